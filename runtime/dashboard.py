"""Stands where the full distribution has its dashboard."""

from tilefwk.base.errors import NotInstalledError

raise NotInstalledError("the dashboard")
