"""Pipelines and meta-estimators, whose parts each get their own algorithm."""
