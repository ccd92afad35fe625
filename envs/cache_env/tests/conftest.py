import os
from pathlib import Path

import pytest

from sql_env.agents.local_server import local_server
from sql_env.startup import skip_stock_web_ui

skip_stock_web_ui()

_BASELINE_VARIABLES = (
    *("ENV_URL", "EPISODE_SEED", "TASK_ID", "RUN_ALL_TASKS"),
    *("API_BASE_URL", "MODEL_NAME", "HF_TOKEN", "OPENAI_API_KEY"),
)


@pytest.fixture(scope="session", autouse=True)
def without_own_settings():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("CACHE_ENV_") or name in _BASELINE_VARIABLES:
                patch.delenv(name)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="session")
def project():
    return Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def url(without_own_settings):
    with local_server("cache_env.app") as url:
        yield url
