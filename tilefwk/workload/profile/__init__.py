"""Profiles: kernel_details, op_summary, the profiler's SQLite file and msmodeling's tables."""
