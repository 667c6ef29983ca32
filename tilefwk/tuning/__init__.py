"""The tuning steps, as plain functions: plan, search, store, report."""
