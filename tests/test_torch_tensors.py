from contextlib import contextmanager

import pytest

from sql_env import SQLAction, SQLEnvClient, SQLEnvironment

pytestmark = pytest.mark.full

REPLY = list(b"QUERY SELECT 41 + 1")


@pytest.fixture(params=["environment", "client"])
def opened(request):
    """opened(**options) gives reset, step and state, of an environment or of a client."""

    @contextmanager
    def open_(**options):
        if request.param == "environment":
            env = SQLEnvironment(**options)
            yield env.reset, env.step, lambda: env.state
            return
        with SQLEnvClient(request.getfixturevalue("server").url, **options).sync() as client:
            yield (
                lambda **chosen: client.reset(**chosen).observation,
                lambda action: client.step(action).observation,
                client.state,
            )

    return open_


@pytest.mark.parametrize("options", [{}, {"return_tensors": "pt"}])
def test_tokens_come_as_flat_int64_tensors_that_the_caller_owns(opened, options):
    import torch

    with opened(**options) as (reset, step, state):
        first = reset(task_id=torch.tensor(1))
        opening = first.tokens.clone()
        first.tokens.zero_()
        second = step("DESCRIBE orders")
        history = state().history_tokens
    for ids in first.tokens, first.loss_mask, second.tokens, second.loss_mask, history:
        assert (type(ids), ids.dtype, ids.dim()) == (torch.Tensor, torch.int64, 1)
    assert torch.equal(second.tokens[: len(opening)], opening)
    assert torch.equal(second.tokens, history)


def test_tensors_are_taken_as_tokens(opened):
    import torch

    flat = torch.tensor(REPLY)
    with opened() as (reset, step, _):
        for tokens in flat, flat[None], flat.int(), list(flat):
            reset(task_id=1)
            observation = step(SQLAction(tokens=tokens))
            assert observation.tokens[observation.loss_mask == 1].tolist() == REPLY
            assert list(observation.result_preview[0].values()) == [42]


def test_a_tensor_that_is_not_one_row_of_ids_is_refused():
    import torch

    for tokens in torch.tensor([REPLY, REPLY]), torch.tensor([65.0]), torch.tensor([-100]):
        with pytest.raises(ValueError, match="tokens"):
            SQLAction(tokens=tokens)
