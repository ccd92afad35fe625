"""A run's episodes as training data: correct ones for SFT, and right and wrong pairs for DPO."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Any

from sql_env.agents.runs.records import EpisodeRecord, Step
from sql_env.agents.runs.run_file import RunRecord
from sql_env.errors import NotFoundError, UsageError
from sql_env.options import EpisodeOptions
from sql_env.server.actions.reading import parse_reply, with_tool_calls

_Line = dict[str, Any]


class Reuse:
    """Sorts a run's episodes into right and wrong ones, by the verdicts that its file holds.

    Attributes:
        left_out: How many episodes cannot be learnt from, by the reason.
    """

    def __init__(self, run: RunRecord, episodes: Iterable[EpisodeRecord]) -> None:
        self.left_out: Counter[str] = Counter()
        self._right: list[EpisodeRecord] = []
        self._wrong: list[EpisodeRecord] = []
        seen = set()
        for episode in episodes:
            if episode.failure or not episode.steps:
                continue
            options = run.options_of(episode)
            if options.style == "tools" and not episode.tools:
                raise UsageError(
                    "The run file lacks its tools' declarations. To add them, repeat the "
                    "`sql-env eval` command that made it. Finished episodes are not played again"
                )
            is_right = episode.is_correct(run.config.options.verifier)
            transcript = _opening(episode), tuple(step.reply for step in episode.steps)
            if flaw := _flaw(episode, is_right, options):
                self.left_out[flaw] += 1
            elif transcript not in seen:
                seen.add(transcript)
                (self._right if is_right else self._wrong).append(episode)
            elif is_right:
                self.left_out["that repeat another"] += 1

    def demonstrations(self) -> Iterator[_Line]:
        """Yield each correct episode as a conversation that ends with its answer."""
        for episode in self._right:
            yield _line(episode, messages=_messages(episode))

    def pairs(self) -> Iterator[_Line]:
        """Pair right and wrong episodes of one prompt, each at most once, nearest misses first.

        The steps that both began with belong to the pair's prompt.
        """
        wrong = defaultdict(list)
        for episode in sorted(self._wrong, key=lambda episode: episode.score):
            wrong[_opening(episode)].append(episode)
        for right in self._right:
            if others := wrong[_opening(right)]:
                other = others.pop()
                start = len(right.prompt) + 2 * _shared_steps(right.steps, other.steps)
                chosen, rejected = _messages(right), _messages(other)
                yield _line(
                    right, prompt=chosen[:start], chosen=chosen[start:], rejected=rejected[start:]
                )


def episodes_of(run: RunRecord, splits: Collection[str]) -> list[EpisodeRecord]:
    """Return the run's episodes of these splits, or with none named, all of them."""
    present = list(dict.fromkeys(episode.split for episode in run.episodes.values()))
    if absent := [name for name in splits if name not in present]:
        raise NotFoundError(f"The run has no episode of {absent[0]}. It has {', '.join(present)}")
    if not splits:
        run.require_one_split()
    return [episode for episode in run.episodes.values() if not splits or episode.split in splits]


def _flaw(episode: EpisodeRecord, is_right: bool, options: EpisodeOptions) -> str | None:
    """Say why an episode would teach the wrong thing, if it would."""
    if not episode.prompt or episode.prompt_cut:
        return "whose prompt is not known"
    if not all(step.reply for step in episode.steps):
        return "with a reply that has no text"
    if is_right and episode.cut_replies:
        return "with a reply that was cut off"
    has_answered = episode.stop_reason in ("answered", "solved") and episode.steps[-1].reward
    if is_right and (not has_answered or (options.grades_last_query and _skips_an_answer(episode))):
        return "that never answered"
    return None


def _skips_an_answer(episode: EpisodeRecord) -> bool:
    """Tell whether a dialogue went on to its next question with no answer to the one before."""
    ends = (parse_reply(a.reply) for a, b in pairwise(episode.steps) if a.turn != b.turn)
    return not all(command and command.action.ends_episode for command in ends)


def _opening(episode: EpisodeRecord) -> tuple[str, ...]:
    return episode.task_id, repr(episode.tools), *(each["content"] for each in episode.prompt)


def _shared_steps(ours: Sequence[Step], theirs: Sequence[Step]) -> int:
    """Count the steps that two episodes begin with alike. Each keeps at least its last."""
    both = zip(ours[:-1], theirs[:-1], strict=False)
    alike = ((a.reply, a.response) == (b.reply, b.response) for a, b in both)
    return sum(takewhile(bool, alike))


def _messages(episode: EpisodeRecord) -> list[dict[str, Any]]:
    """Write the conversation up to the last reply. What answers that would give the grade away."""
    messages = list(episode.prompt)
    for step in episode.steps:
        command = parse_reply(step.reply) if episode.tools else None
        role = "tool" if command and command.form == "call" else "user"
        messages.append({"role": "assistant", "content": step.reply})
        messages.append({"role": role, "content": step.response})
    return with_tool_calls(messages, json_text=False)[:-1]


def _line(episode: EpisodeRecord, **conversations: object) -> _Line:
    tools = {"tools": episode.tools} if episode.tools else {}
    return {"task_id": episode.task_id, **conversations, **tools}
