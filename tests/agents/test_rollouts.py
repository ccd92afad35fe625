import asyncio
import threading

import numpy
import pytest

from sql_env import rollout, rollout_async
from sql_env.errors import UsageError

IM_END = 258
SCRIPT = "CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1), (2), (3)"


class Scripted:
    """Says the same in every episode, in the built-in tokenizer's ids, with distinct logprobs."""

    def __init__(self, *replies):
        self.replies = [[*r.encode(), IM_END] if isinstance(r, str) else r for r in replies]
        self.batches = []
        self.threads = set()

    def __call__(self, prompts):
        turn = len(self.batches)
        self.batches.append(prompts)
        self.threads.add(threading.current_thread())
        return [(self.replies[turn], self.logprobs(turn)) for _ in prompts]

    def logprobs(self, turn):
        return [-(turn + 1) - n / 1024 for n in range(len(self.replies[turn]))]


@pytest.fixture(scope="module")
def own(make_tasks):
    return make_tasks(SCRIPT, "SELECT n FROM t", "SELECT sum(n) FROM t")


def test_the_mask_and_logprobs_lie_on_exactly_the_sampled_tokens(own):
    unclosed = list(b"SAMPLE t")
    generate = Scripted(unclosed, "ANSWER SELECT n FROM t")
    played = rollout(generate, None, ["own/0", "own/1"], data=own, return_tensors="np")
    for tokens, mask, logprobs in zip(
        played.tokens, played.loss_mask == 1, played.logprobs, strict=True
    ):
        assert tokens[mask].tolist() == unclosed + generate.replies[1]
        assert logprobs[mask].tolist() == generate.logprobs(0) + generate.logprobs(1)
        assert not logprobs[~mask].any()
    assert played.rewards[0] == 1 > played.rewards[1]
    assert played.tokens.dtype == played.loss_mask.dtype == numpy.int64
    assert played.logprobs.dtype == played.rewards.dtype == numpy.float32


def test_an_episode_that_ends_leaves_the_batch_and_is_padded(own):
    generate = Scripted("DESCRIBE t", "ANSWER SELECT n FROM t")
    episodes = [{"task_id": "own/0", "max_steps": 1}, "own/0"]
    played = rollout(generate, None, episodes, data=own, max_steps=5, return_tensors=None)
    assert [len(batch) for batch in generate.batches] == [2, 1]
    assert [last.stop_reason for last in played.observations] == ["max_steps", "answered"]
    short, long = (last.tokens for last in played.observations)
    padding = [0] * (len(long) - len(short))
    assert played.tokens == [short + padding, long]
    assert played.attention_mask == [[1] * len(short) + padding, [1] * len(long)]
    [prompt] = generate.batches[1]
    assert long[: len(prompt)] == prompt


def test_episodes_are_exams_unless_asked_otherwise(own):
    def reward(**options):
        generate = Scripted("QUERY SELECT n FROM t")
        options |= {"max_steps": 1, "return_tensors": None}
        return rollout(generate, None, ["own/0"], data=own, **options).rewards[0]

    assert (reward(), reward(mode="practice")) == (0, 1)


def test_a_reply_beyond_the_vocabulary_does_not_shift_later_logprobs(own):
    generate = Scripted([65, 9999], [], "ANSWER SELECT n FROM t")
    played = rollout(generate, None, ["own/0"], data=own, return_tensors="np")
    assert played.logprobs[played.loss_mask == 1].tolist() == generate.logprobs(2)


def test_a_prompt_past_max_tokens_is_never_generated_from(own):
    played = rollout(Scripted(), None, ["own/0"], data=own, max_tokens=5, return_tensors="np")
    assert played.observations[0].stop_reason == "max_tokens"
    assert played.rewards.tolist() == [0]
    assert not played.loss_mask.any()


def test_a_server_gives_what_this_process_gives(server):
    def play(**where):
        generate = Scripted("SAMPLE orders", "ANSWER SELECT count(*) FROM orders")
        episodes = [{"seed": seed, "episode_id": f"rollout-{seed}"} for seed in range(3)]
        played = rollout(generate, None, episodes, return_tensors=None, **where)
        return played.tokens, played.logprobs, played.rewards, played.observations

    assert play(url=server.url) == play()


def test_it_can_be_called_inside_an_event_loop_and_generates_in_that_thread(own):
    generate = Scripted("ANSWER SELECT n FROM t")

    async def notebook_cell():
        return rollout(generate, None, ["own/0"], data=own, return_tensors=None)

    assert asyncio.run(notebook_cell()).rewards == [1]
    assert generate.threads == {threading.current_thread()}


def test_a_failure_of_generate_is_raised_as_it_is(server):
    def generate(prompts):
        raise MemoryError("out of GPU memory")

    with pytest.raises(MemoryError, match="GPU"):
        rollout(generate, None, ["ecommerce/1"] * 2, url=server.url)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"episodes": []}, "empty"),
        ({"episodes": "ecommerce/1"}, "must be a list"),
        ({"episodes": ["ecommerce/1", "ecommerce/999"]}, "ecommerce/999"),
        ({"max_step": 1}, "max_step"),
        ({"view": "text"}, "view"),
        ({"return_tensors": "tf"}, "return_tensors"),
        ({"url": "http://127.0.0.1", "data": "tasks.jsonl"}, "not both"),
        ({"url": "http://127.0.0.1", "system_prompt": ""}, "not both"),
        ({"generate": lambda prompts: []}, "0 replies to 1 prompts"),
        ({"generate": lambda prompts: [([65, 66], [0.0])]}, "2 ids but 1 logprobs"),
    ],
)
def test_a_callers_mistake_is_named(arguments, cause):
    usual = {"generate": Scripted(), "tokenizer": None, "episodes": ["ecommerce/1"]}
    with pytest.raises(UsageError, match=cause):
        rollout(**usual | arguments)


def test_a_batch_may_mix_kinds_in_lock_step_or_each_at_its_own_pace():
    cancelled = "FROM orders WHERE status = 'cancelled'"
    answers = {
        "How many orders": f"SELECT count(*) {cancelled}",
        "How many different": f"SELECT count(DISTINCT customer_id) {cancelled}",
        "Delete every": f"DELETE {cancelled}",
        "is faulty": "SELECT count(*) FROM Students WHERE major IS NULL",
    }

    def reply_to(prompt):
        text = bytes(id_ for id_ in prompt if id_ < 256).decode()
        ids = [*f"ANSWER {answers[max(answers, key=text.rfind)]}".encode(), IM_END]
        return ids, [-1.0] * len(ids)

    async def generate(prompt):
        return reply_to(prompt)

    tasks, options = ["dialogues/1", "writes/1", "repairs/1"], {"return_tensors": "np"}
    played = rollout(lambda prompts: map(reply_to, prompts), None, tasks, max_steps=1, **options)
    assert played.rewards.tolist() == [1, 1, 1]
    assert ((played.tokens == IM_END) * played.loss_mask).sum(1).tolist() == [2, 1, 1]
    assert (played.logprobs == -played.loss_mask).all()
    paced = asyncio.run(rollout_async(generate, None, tasks, max_steps=1, **options))
    assert paced.tokens.tolist() == played.tokens.tolist()
