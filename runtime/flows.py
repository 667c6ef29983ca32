"""Stands where the full distribution has its Prefect flows."""

from tilefwk.base.errors import NotInstalledError

raise NotInstalledError("Prefect", instead="tune with --direct (in Python, direct=True)")
