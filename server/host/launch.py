"""Run an app under uvicorn, set for many small messages."""

import gc
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from tempfile import TemporaryDirectory

import uvicorn
from uvicorn.importer import import_from_string

from sql_env.server.host.settings import SHARED_FOLDER, SHARED_KEY, ServerSettings

_FACTORY = "SQL_ENV_WORKER_FACTORY"


def serve(factory: str, settings: ServerSettings) -> None:
    """Serve until stopped. `factory` is the "module:function" that makes the app in each worker."""
    print(f"Serving on http://{settings.host}:{settings.port}", file=sys.stderr)
    if settings.needs_made_key:
        os.environ[SHARED_KEY] = settings.make_key()
    _allow_many_sockets()
    # After a clean shutdown uvicorn raises the signal again, which would read as a crash.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        if settings.workers > 1:
            folder = stack.enter_context(TemporaryDirectory(prefix="sql-env-"))
            os.environ[SHARED_FOLDER] = os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
            os.environ[_FACTORY], factory = factory, f"{__name__}:_worker_app"
        uvicorn.run(
            factory,
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=settings.workers,
            # Left alone, uvicorn would believe the forwarding headers of any caller on loopback.
            proxy_headers=bool(os.getenv("FORWARDED_ALLOW_IPS")),
            access_log=False,
            log_config=None,
            backlog=4096,
            timeout_graceful_shutdown=3,
            timeout_worker_healthcheck=120,
            ws_per_message_deflate=False,
            # Room above our own limit, so that most oversized messages get a reply, not a close.
            ws_max_size=4 * settings.max_message_bytes,
            # Pings let TCP notice a dead peer. They have no timeout: a busy trainer answers late.
            ws_ping_interval=30,
            ws_ping_timeout=None,
        )


def _worker_app() -> object:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    return import_from_string(os.environ[_FACTORY])()


def _stop_with_parent() -> None:
    """A parent that is killed can neither stop its workers nor remove their folder."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(os.environ[SHARED_FOLDER], ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)


def tune_gc() -> None:
    """Call once an app is built, so that the collector skips what will never be freed."""
    gc.freeze()
    # Collect seldom, but often reach the oldest generation, where circular parse trees end up.
    gc.set_threshold(10_000, 3, 3)


def _allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
