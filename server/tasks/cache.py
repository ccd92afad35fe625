"""Where fetched data lives."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    configured = os.environ.get("SQL_ENV_CACHE")
    return Path(configured).expanduser() if configured else user_cache_path("sql-env")


def spider_folder() -> Path:
    return cache_folder() / "spider"
