import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """Keep the developer's own settings and downloaded data out of every test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SQL_ENV_")]:
            patch.delenv(name)
        patch.setenv("SQL_ENV_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Each child process would otherwise compile the whole dependency tree again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the public data is not in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def spider(shared):
    return shared / "spider"
