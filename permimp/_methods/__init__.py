"""One file for each public method."""
