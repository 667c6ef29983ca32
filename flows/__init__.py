"""Prefect flows, schedules and task runners. They wrap `tilefwk.tuning` and hold no logic."""
