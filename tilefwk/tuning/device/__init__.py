"""Timing tilings on the user's device, through their command or callable."""
