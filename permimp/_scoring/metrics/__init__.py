"""Metrics that score many shuffles at once."""
