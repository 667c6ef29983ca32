"""Fitting the cost model's constants to measured times."""
