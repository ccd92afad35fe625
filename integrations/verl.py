"""SQLEnv as an agent loop of verl. See docs/training.md.

A YAML file names the loop and its settings. It has no `@register`, which on import would
replace that file's entry and so drop the settings.
"""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from inspect import signature
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.utils.profiler import simple_timer
from verl.utils.rollout_trace import rollout_trace_op
from verl.workers.rollout.replica import TokenOutput

from sql_env.agents.rollouts import TokenEpisode, sampled_span
from sql_env.errors import UsageError
from sql_env.integrations.settings import (
    fit_task_id,
    options_of_row,
    plain,
    run_to_record,
    steps_within,
    target_and_options,
    with_template_variables,
)
from sql_env.server.chat.endpoint import check_finished
from sql_env.server.chat.tokenizers import load_chat

__all__ = ["SQLAgentLoop"]

_VERLS_OWN = {*signature(AgentLoopBase.__init__).parameters, "name", "tools"}


class SQLAgentLoop(AgentLoopBase):
    """Plays a row's task token for token, and gives verl the episode's final score.

    Args:
        max_new_tokens: The longest reply. By default, what is left of `response_length`.
        record: A run file, to which each episode is appended.
        **settings: Where to play, such as `url` or `data`, and reset options, as in `rollout`.
    """

    def __init__(
        self,
        *args: Any,
        max_new_tokens: int | None = None,
        record: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(*args, **{k: v for k, v in settings.items() if k in _VERLS_OWN})
        ours = {k: v for k, v in settings.items() if k not in _VERLS_OWN}
        tokenizer = with_template_variables(
            self.processor or self.tokenizer,
            plain(self.apply_chat_template_kwargs),
            ours.get("url"),
        )
        self._target, self._options = target_and_options(ours, tokenizer)
        self._run = run_to_record(record, tokenizer)
        if max_new_tokens is not None and max_new_tokens < 1:
            raise UsageError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        self._longest_reply = max_new_tokens or self.rollout_config.response_length

    @rollout_trace_op
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        config, priority = self.rollout_config, int(row.get("priority", 0))
        options = options_of_row(row, self._options, config.multi_turn.max_assistant_turns)
        options["task_id"] = await asyncio.to_thread(
            fit_task_id,
            self._target,
            options["task_id"],
            row.get("extra_info"),
            options.get("engine"),
        )
        # One id for all its turns keeps an episode on the server that has its prefix cached.
        request_id = f"det-{priority}" if config.full_determinism else uuid4().hex
        # A base model's own EOS token may not be the one that ends its template's turns.
        stop = {
            *sampling_params.get("stop_token_ids", ()),
            *load_chat(self._target.tokenizer).stop_tokens,
        }
        sampling_params = {**sampling_params, "stop_token_ids": sorted(stop)}
        seconds: dict[str, float] = {}
        replies: list[TokenOutput] = []

        async with aclosing(TokenEpisode(self._target, self._run)) as episode:
            start = await self._start(episode, options)
            while not episode.observation.done:
                tokens = episode.observation.tokens
                room = min(self._longest_reply, start + config.response_length - len(tokens))
                with simple_timer("generate_sequences", seconds):
                    reply = await self.server_manager.generate(
                        request_id=request_id,
                        prompt_ids=tokens,
                        sampling_params={**sampling_params, "max_tokens": room},
                        priority=priority,
                    )
                check_finished(reply.stop_reason)
                replies.append(reply)
                with simple_timer("tool_calls", seconds):
                    await episode.step(reply.token_ids, reply.log_probs)

        last = episode.observation
        start = min(start, len(last.tokens) - 1)
        end = sampled_span(last.loss_mask).stop if 1 in last.loss_mask else start + 1
        experts = replies[-1].routed_experts if replies else None
        return AgentLoopOutput(
            prompt_ids=last.tokens[:start],
            response_ids=last.tokens[start:end],
            response_mask=last.loss_mask[start:end],
            response_logprobs=episode.logprobs[start:end]
            if sampling_params.get("logprobs")
            else None,
            routed_experts=None if experts is None else experts[:end],
            multi_modal_data={},
            reward_score=last.final_score,
            num_turns=len(last.messages) - 1,
            metrics=seconds,
            extra_fields={
                **_weight_versions(replies),
                "turn_scores": [],
                "tool_rewards": [],
                "reward_extra_info": episode.record().metrics(accuracy="acc"),
            },
        )

    async def _start(self, episode: TokenEpisode, options: Mapping[str, Any]) -> int:
        """Start an episode that ends within verl's limits. Returns its prompt's length."""
        await episode.start(options)
        first, config = episode.observation, self.rollout_config
        steps = steps_within(config.multi_turn.max_assistant_turns, first)
        if steps != first.steps_left:
            options = {**options, "max_steps": steps}
            await episode.start(options)
        length = len(episode.observation.tokens)
        if length > config.prompt_length:
            raise UsageError(
                f"The prompt of {options['task_id']} has {length:,} tokens, but verl's "
                f"prompt_length is {config.prompt_length:,}. Raise data.max_prompt_length"
            )
        # The limit depends on the prompt's length, which only a reset can tell.
        limit = length + config.response_length
        await episode.start(
            {**options, "max_tokens": min(options.get("max_tokens") or limit, limit)}
        )
        return length


def _weight_versions(replies: list[TokenOutput]) -> dict[str, Any]:
    """verl tells how stale an episode is by the oldest and newest weights that sampled it."""
    if not replies:
        return {}
    newest = replies[-1].extra_fields.get("max_global_steps")
    return replies[0].extra_fields | {"max_global_steps": newest}
