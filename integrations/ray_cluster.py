"""Joining a Ray cluster, or starting one that talks to nothing but this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from sql_env.errors import UsageError

GUARDED_VERSION = "2.61"
"""The Ray whose private functions the guards here and in ray_serve.py were checked against."""

_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would copy the working directory and build an environment in each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Ray's switch for a single machine, on Linux too. With it Ray listens on loopback alone, and
# does not find its own address by opening a socket towards 8.8.8.8.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def ray_cluster(address: str = "local", *, cpus: int | None = None) -> Iterator[str]:
    """Be connected to the cluster at `address` during the block, and give its address.

    "local" starts a private cluster of `cpus` CPUs on loopback, which ends with the block. Enter
    the block before anything imports Ray, which reads its variables on import.
    """
    if find_spec("ray") is None:
        raise UsageError("Ray is not installed: install this package's ray extra")
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if address == "local":
        os.environ.update(_LOOPBACK_ONLY)
        if ray_internal("ray._private.ray_constants:ENABLE_RAY_CLUSTER"):
            raise UsageError("Ray was imported too early to be kept on loopback: import it later")
    import ray

    try:
        yield _start(cpus) if address == "local" else _join(address)
    finally:
        ray.shutdown()


def ray_internal(name: str) -> Any:
    """Look up a private name of Ray's that a guard needs. Without it, nothing may start."""
    import ray

    with suppress(ImportError, AttributeError):
        if ray.__version__.startswith(f"{GUARDED_VERSION}."):
            return resolve_name(name)
    raise UsageError(
        f"Ray {ray.__version__} cannot be kept on loopback, which needs {name} as Ray "
        f"{GUARDED_VERSION} has it. Install this package's ray extra, or join a running cluster"
    )


def _start(cpus: int | None) -> str:
    import ray

    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process,
    # whose one act is to ask the clouds' metadata services where it runs. No option prevents it.
    node = ray_internal("ray._private.node:Node")
    start_api_server = ray_internal("ray._private.node:Node.start_api_server")
    node.start_api_server = lambda *_, **__: None
    try:
        context = ray.init(
            "local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR
        )
    finally:
        node.start_api_server = start_api_server
    return context.address_info["gcs_address"]


def _join(address: str) -> str:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"The Ray cluster at {address} cannot be joined: {error}") from error
    return address
