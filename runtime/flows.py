"""Stands where the full distribution has its Prefect flows."""

from tilefwk.base.errors import NotInstalledError

raise NotInstalledError("Prefect", instead="add --direct where the command has it (direct=True)")
