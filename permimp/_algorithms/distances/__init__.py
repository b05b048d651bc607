"""Models that compare a row with stored rows: kernel machines and nearest neighbours."""
