from typing import get_args

import pytest

from sql_env import SQLEnvironment
from sql_env.errors import UsageError
from sql_env.server.actions.table import ACTIONS
from sql_env.server.episode.perform import Performer
from sql_env.vocabulary import ActionType


def test_every_action_on_the_wire_has_a_row_and_a_method():
    methods = {name for name in vars(Performer) if not name.startswith("_")} - {"perform", "grade"}
    assert set(get_args(ActionType)) == set(ACTIONS) == methods


def test_half_a_character_is_refused_or_replaced_where_it_enters():
    env = SQLEnvironment("Be\ud800", return_tensors=None)
    assert env.reset(task_id=1).messages[0]["content"] == "Be?"
    with pytest.raises(UsageError, match="unicode"):
        env.step("SELECT '\ud800'")
    with pytest.raises(UsageError, match="unicode"):
        env.reset(episode_id="\ud800")
    assert env.step('{"sql": "SELECT \'\\ud800\'"}').error.kind == "no_action"
    action = env.message_to_action({"role": "assistant", "content": "SELECT '\ud800' AS c"})
    assert env.step(action).result_preview == [{"c": "?"}]
