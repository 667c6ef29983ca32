"""Profiler CSVs: kernel_details, op_summary and the msmodeling database."""
