"""The baseline: an echo environment, served just as OpenEnv's template serves one."""

import sys
from typing import Any

from sql_env.startup import skip_stock_web_ui

skip_stock_web_ui()

import uvicorn  # noqa: E402
from openenv.core.env_server import Action, Environment, Observation, State, create_app  # noqa: E402


class EchoAction(Action):
    action_description: str


class EchoObservation(Observation):
    echoed: str = ""


class Echo(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, **_: Any) -> EchoObservation:
        return EchoObservation()

    def step(self, action: EchoAction, **_: Any) -> EchoObservation:
        return EchoObservation(echoed=action.action_description, reward=0.0)

    @property
    def state(self) -> State:
        return State()


if __name__ == "__main__":
    app = create_app(Echo, EchoAction, EchoObservation, max_concurrent_envs=1024)
    uvicorn.run(app, port=int(sys.argv[1].removeprefix("--port=")), log_level="warning")
