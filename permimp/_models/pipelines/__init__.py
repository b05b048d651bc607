"""Tracing a Pipeline: which outputs of its first steps come from which column of X."""
