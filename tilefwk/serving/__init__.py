"""Estimate, lookup and replay. Nothing here searches."""
