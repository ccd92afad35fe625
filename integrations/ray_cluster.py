"""Joining a Ray cluster, or starting one that talks to nothing but this machine."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from sql_env.errors import UsageError

_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or under `uv run`, Ray copies the working directory and builds an environment in each worker.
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
        _keep_to_loopback()

    import ray

    try:
        yield _start(cpus) if address == "local" else _join(address)
    finally:
        ray.shutdown()


def _keep_to_loopback() -> None:
    if "ray" in sys.modules and not _LOOPBACK_ONLY.items() <= os.environ.items():
        raise UsageError("Start a local cluster before importing Ray, or it would leave loopback")
    os.environ.update(_LOOPBACK_ONLY)


def _start(cpus: int | None) -> str:
    import ray
    from ray._private.node import Node

    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process,
    # whose one act is to ask the clouds' metadata services where it runs. No option prevents it.
    start_api_server, Node.start_api_server = Node.start_api_server, lambda *_, **__: None
    try:
        context = ray.init(
            "local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR
        )
    finally:
        Node.start_api_server = start_api_server
    return context.address_info["gcs_address"]


def _join(address: str) -> str:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"The Ray cluster at {address} cannot be joined: {error}") from error
    return address
