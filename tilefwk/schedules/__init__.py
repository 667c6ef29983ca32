"""Schedules, their triggers, and the jobs that they run."""
