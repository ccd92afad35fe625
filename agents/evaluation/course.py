"""The course of a training run: its accuracy and reward as it went, and the episodes to show."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from sql_env.agents.runs.records import EpisodeRecord
from sql_env.agents.runs.run_file import RunRecord

MOST_SHOWN = 4000
"""A page lists at most this many episodes of training. Its figures count them all."""

_MOST_POINTS = 60
_FEWEST_IN_A_POINT = 32


@dataclass(frozen=True, slots=True)
class Stretch:
    """Episodes that were played one after another, numbered from 1."""

    first: int
    last: int
    trainer_steps: tuple[int, ...]
    """The trainer's step at the first and at the last, if it told."""
    accuracy: float
    reward: float

    def __str__(self) -> str:
        steps = " (steps {:,} to {:,})".format(*self.trainer_steps) if self.trainer_steps else ""
        return (
            f"episodes {self.first:,} to {self.last:,}{steps}: "
            f"accuracy {self.accuracy:.1%}, reward {self.reward:.3f}"
        )


def course_of(run: RunRecord, most: int = _MOST_POINTS) -> dict[str, list[Stretch]]:
    """Cut each split's episodes into equal stretches. An evaluation has no course.

    They are in the order played and not by step, since a resumed training repeats some steps.
    """
    splits: dict[str, list[EpisodeRecord]] = {}
    for episode in run.episodes.values() if run.config.is_training else ():
        if not episode.failure:
            splits.setdefault(episode.split, []).append(episode)
    return {split: _stretches(episodes, most) for split, episodes in splits.items()}


def _stretches(episodes: Sequence[EpisodeRecord], most: int) -> list[Stretch]:
    count = min(most, len(episodes), max(2, len(episodes) // _FEWEST_IN_A_POINT))
    stretches = []
    for start, stop in pairwise(n * len(episodes) // count for n in range(count + 1)):
        some = episodes[start:stop]
        first, last = some[0].trainer_step, some[-1].trainer_step
        steps = () if first is None or last is None else (first, last)
        accuracy = fmean(episode.outcome == "correct" for episode in some)
        stretches.append(Stretch(start + 1, stop, steps, accuracy, fmean(e.score for e in some)))
    return stretches


def course_text(run: RunRecord) -> str:
    """Tell the course in a few lines for each split."""
    return "".join(
        f"\n\nOver the course of training on {split}:" + "".join(f"\n  {s}" for s in stretches)
        for split, stretches in course_of(run, most=4).items()
    )


def shown(run: RunRecord) -> RunRecord:
    """Keep the episodes that a page lists: of a long training, some from all through it."""
    if not run.config.is_training or len(run.episodes) <= MOST_SHOWN:
        return run
    keys = list(run.episodes)
    kept = (keys[n * (len(keys) - 1) // (MOST_SHOWN - 1)] for n in range(MOST_SHOWN))
    return RunRecord(run.config, {key: run.episodes[key] for key in kept})
