"""`/health` under real shortages, which the kernel's limits on this process bring about."""

import os
import resource
from contextlib import contextmanager

import pytest
from fastapi.testclient import TestClient

from sql_env import SQLAction, SQLEnvironment, SQLObservation, SQLState
from sql_env.options import ResetOptions
from sql_env.server.app import create_app
from sql_env.server.host import ServerSettings, Service, base_app
from sql_env.server.host.settings import SHARED_FOLDER


def bare_host():
    models = ResetOptions, SQLAction, SQLObservation, SQLState
    return base_app(
        Service("bare", ServerSettings(), lambda: SQLEnvironment(return_tensors=None), *models)
    )


@pytest.fixture(params=[create_app, bare_host])
def http(request, tmp_path, monkeypatch):
    monkeypatch.setenv(SHARED_FOLDER, str(tmp_path))
    with TestClient(request.param(), raise_server_exceptions=False) as client:
        client.post("/reset", json={"task_id": 1})
        assert client.get("/health").json()["status"] == "healthy"
        yield client
        assert client.get("/health").status_code == 200, "it recovers"


@contextmanager
def limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_health_fails_when_descriptors_run_out(http):
    os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    with limited(resource.RLIMIT_NOFILE, lowest_free + 2):
        health = http.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "unhealthy")
    assert "Too many open files" in health.json()["shortages"][0]


def test_health_fails_when_episodes_cannot_be_stored(http):
    with limited(resource.RLIMIT_FSIZE, 1):
        step = http.post("/step", json={"action": {"action_description": "DESCRIBE"}})
        health = http.get("/health")
    assert (step.status_code, health.status_code) == (500, 503)
    assert "temporary folder" in health.json()["shortages"][0]
