"""Folds: split the rows, fit a clone on each training part, measure, and pool."""
