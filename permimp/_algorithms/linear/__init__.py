"""Models that begin with a sum of one term for each column."""
