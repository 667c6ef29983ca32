"""Where tilefwk keeps its state."""

import os
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_data_path


def home_folder() -> Path:
    """TILEFWK_HOME, else the user's data folder. Writers create it; readers do not."""
    chosen = os.environ.get("TILEFWK_HOME")
    return Path(chosen).expanduser().absolute() if chosen else user_data_path("tilefwk")


def database_url() -> str:
    return os.environ.get("TILEFWK_DB") or f"sqlite:///{quote(str(home_folder()))}/tilefwk.db"
