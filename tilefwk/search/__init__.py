"""PGO and Optuna over any space and cost."""
