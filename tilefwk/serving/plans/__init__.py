"""What a result is, with no store: its key, its plan, its gain and the report."""
