"""A run on disk: JSON Lines, with a header and then an episode a line, appended as they end."""

import fcntl
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol, TypeVar

from pydantic import BaseModel, PositiveInt, ValidationError
from pydantic_core import from_json

from sql_env.agents.runs.records import EpisodeRecord, PolicyInfo, RunConfig, with_answer
from sql_env.agents.runs.summary import Summary, summarize
from sql_env.data import BUILT_IN, KIND_SPLITS
from sql_env.errors import DataError, UsageError, summary
from sql_env.options import EpisodeOptions
from sql_env.server.files import atomic_write
from sql_env.vocabulary import Rule

logger = logging.getLogger(__name__)

VERSION = 2
"""That of a training run. An evaluation is written as version 1, which every release reads."""

_OPENING = b'{"format":"sql-env-run"'

Model = TypeVar("Model", bound=BaseModel)


class Asked(Protocol):
    """A task, as any listing gives it."""

    @property
    def task_id(self) -> str: ...
    @property
    def question(self) -> str: ...


class _Stamp(BaseModel):
    format: Literal["sql-env-run"]
    version: PositiveInt


class _Header(_Stamp):
    written_by: str
    config: RunConfig


@dataclass(frozen=True, slots=True)
class RunRecord:
    """A run's configuration, and the episodes that it has played so far."""

    config: RunConfig
    episodes: dict[tuple[str, int], EpisodeRecord]
    """The episodes by task and sample. A later line takes the place of an earlier one."""

    @property
    def title(self) -> str:
        level = f" ({self.config.difficulty})" if self.config.difficulty else ""
        verb = "in training on" if self.config.is_training else "on"
        return f"{self.config.policy.model} {verb} {self.config.split}{level}"

    def require_one_split(self) -> None:
        """Refuse to learn from all of a training run whose trainer may have mixed in its tests."""
        if self.config.is_training and len({e.split for e in self.episodes.values()}) > 1:
            raise UsageError(
                f"The run holds episodes of {self.config.split}, and some may be held out. "
                "Name those to learn from with --split"
            )

    def options_of(self, episode: EpisodeRecord) -> EpisodeOptions:
        return episode.options or self.config.options

    def add(self, episode: EpisodeRecord) -> None:
        self.episodes[episode.task_id, episode.sample] = episode

    def played(self) -> list[EpisodeRecord]:
        """Return the episodes that can be graded with no model."""
        return [episode for episode in self.episodes.values() if episode.can_be_graded]

    def in_order(self) -> list[EpisodeRecord]:
        return sorted(self.episodes.values(), key=lambda e: (natural_order(e.task_id), e.sample))

    def summary(self, rule: Rule | None = None) -> Summary:
        """Summarize the run under its own rule, unless another is given."""
        options = self.config.options.model_copy(update={"verifier": rule} if rule else None)
        config, episodes = self.config, self.episodes.values()
        if not config.is_training:
            return summarize(episodes, options, config.tasks * config.samples)
        # A task's episodes came from different weights, so they are not one model's k samples.
        return replace(summarize(episodes, options, len(episodes)), pass_at={}, majority=None)


def natural_order(task_id: str) -> str:
    """Return a sort key that puts task 2 before task 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), task_id)


def read_run(path: Path) -> RunRecord:
    """Read a run, even one that is unfinished or still being written."""
    with path.open("rb") as file:
        return _read(file, path)[0]


@dataclass(slots=True)
class RunWriter:
    """Adds episodes to a run and to its open file. `open_run` makes one."""

    path: Path
    file: BinaryIO
    run: RunRecord
    locks: ExitStack

    def append(self, episode: EpisodeRecord) -> None:
        _write(self.file, episode)
        self.run.add(episode)

    def revise(self, config: RunConfig, episodes: Sequence[EpisodeRecord]) -> None:
        """Replace the configuration and add these episodes at once, so that grades never mix."""
        if not episodes and not self.run.config.differences(config):
            return
        self.file.seek(0)
        lines = (raw.decode("utf-8-sig", errors="replace") for raw in self.file)
        header = _header(next(line for line in lines if not line.isspace()), self.path)
        with atomic_write(self.path.resolve()) as draft:
            file = self.locks.enter_context(_locked(draft))
            shutil.copymode(self.path, draft)
            _write(file, header.model_copy(update={"config": config}))
            shutil.copyfileobj(self.file, file)
            for episode in episodes:
                _write(file, episode)
            file.flush()
            os.fsync(file.fileno())
        self.file, self.run = file, RunRecord(config, self.run.episodes)
        for episode in episodes:
            self.run.add(episode)


@contextmanager
def open_run(
    path: Path, config: RunConfig, tasks: Sequence[Asked] = (), *, restart: bool = False
) -> Iterator[RunWriter]:
    """Start a run at `path`, or go on with the one there if it has the same configuration."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as locks:
        file = locks.enter_context(_locked(path))
        run = None if restart or _never_began(file) else _resume(file, path, config, tasks)
        yield RunWriter(path, file, run or _begin(file, config), locks)


class TrainingRun:
    """Appends episodes of training to a run file, which any number of processes may share.

    It holds nothing open, so it can be pickled or forked, and a resumed training goes on in it.

    Raises:
        UsageError: The file holds something else. It is left as it is.
    """

    def __init__(self, path: str | os.PathLike[str], model: object = None) -> None:
        """`model` is the model's name, or its tokenizer, which knows that."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"record must be a file's path, such as run.jsonl, not {path!r}")
        self.path = Path(path).expanduser().absolute()
        name = model if isinstance(model, str | Path) else getattr(model, "name_or_path", "")
        self._policy = PolicyInfo(kind="trainer", model=str(name or "A model"))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                self._config_in(file)
        except OSError as error:
            raise UsageError(f"Episodes cannot be recorded in {self.path}: {error}") from None

    def append(self, episodes: Sequence[EpisodeRecord], trainer_step: int | None = None) -> None:
        """Add episodes, each of which names its `options`."""
        if not episodes:
            return
        with self.path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            config = self._config_in(file) or _begin(file, self._first_config(episodes)).config
            if other := {rule for e in episodes for rule in e.verdicts or ()} - {*config.rules}:
                raise UsageError(
                    f"{self.path} holds verdicts under {config.options.verifier}, not "
                    f"{other.pop()}. Record each verifier's episodes in a file of their own"
                )
            _end_last_line(file)
            for episode in episodes:
                own = None if episode.options == config.options else episode.options
                changes = {"options": own, "trainer_step": trainer_step}
                _write(file, episode.model_copy(update=changes))

    def _first_config(self, episodes: Sequence[EpisodeRecord]) -> RunConfig:
        options = episodes[0].options or EpisodeOptions()
        return RunConfig(**_extent(episodes), tasks_digest="", policy=self._policy, options=options)

    def _config_in(self, file: BinaryIO) -> RunConfig | None:
        """Read the header, if a whole one has been written."""
        if _never_began(file):
            return None
        file.seek(0)
        lines = (raw.decode("utf-8-sig", errors="replace") for raw in file)
        first = next((line for line in lines if not line.isspace()), "")
        if _OPENING.decode() in first and (config := _header(first, self.path).config).is_training:
            return config
        raise UsageError(f"{self.path} exists and is not a training run. Record in another file")


def _extent(episodes: Collection[EpisodeRecord]) -> dict[str, Any]:
    """Work out the settings of a training run that only its episodes tell."""
    plays = Counter(episode.task_id for episode in episodes)
    splits = ", ".join(dict.fromkeys(episode.split for episode in episodes))
    return {"split": splits, "tasks": len(plays), "samples": max(plays.values())}


def _end_last_line(file: BinaryIO) -> None:
    """Drop the part of a line that a killed process left, so that the next line stands alone."""
    with mmap(file.fileno(), 0, access=ACCESS_READ) as text:
        start = text.rfind(b"\n") + 1
        last = text[start:]
    if last and _is_torn(last):
        file.truncate(start)
    elif last:
        file.write(b"\n")


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is writing to {path}") from None
        yield file


def _begin(file: BinaryIO, config: RunConfig) -> RunRecord:
    file.truncate(0)
    writer = f"sql-env {version('openenv-sql-env')}"
    number = VERSION if config.is_training else 1
    _write(file, _Header(format="sql-env-run", version=number, written_by=writer, config=config))
    return RunRecord(config, {})


def _never_began(file: BinaryIO) -> bool:
    """Tell whether the file is empty, or holds only a torn header."""
    file.seek(0)
    first = file.readline(1_000_000)
    return _OPENING.startswith(first[: len(_OPENING)]) and _is_torn(first)


def _resume(
    file: BinaryIO, path: Path, config: RunConfig, tasks: Sequence[Asked]
) -> RunRecord | None:
    """Read the run in the file, or None if nothing was graded, as after a misspelt model name."""
    file.seek(0)
    run, end = _read(file, path)
    if run.config.is_training:
        raise UsageError(f"{path} holds a training run. Choose another --out")
    if not run.played():
        return None
    # Grading the run again makes up for another engine's version, and finds reworded tasks.
    allowed = {*config.engines, "tasks_digest"} if _is_on(run, tasks) else {*config.engines}
    if config.options.hints is None:
        allowed.add("hints")  # The run keeps its own.
    differences = {k: v for k, v in run.config.differences(config).items() if k not in allowed}
    if changes := [_change_text(key, *values) for key, values in differences.items()]:
        raise UsageError(
            f"{path} holds a different run: {'; '.join(changes)}. "
            "Choose another --out, or replace it with --force"
        )
    file.truncate(end)
    file.seek(end - 1)
    if file.read(1) != b"\n":
        file.write(b"\n")
    return run


def _change_text(setting: str, was: object, now: object) -> str:
    if setting == "style_digest" and was and now:
        return "the style's templates have changed, in its file or in the built-in style under it"
    return f"{setting} was {was!r}, not {now!r}"


def _is_on(run: RunRecord, tasks: Sequence[Asked]) -> bool:
    """Tell whether these are the run's tasks, perhaps reworded.

    A user's split in which no question is as it was may be other data altogether.
    """
    questions = {task.task_id: task.question for task in tasks}
    if not all(task_id in questions for task_id, _ in run.episodes):
        return False
    is_built_in = run.config.split in (*BUILT_IN, *KIND_SPLITS)
    return is_built_in or any(e.question == questions[e.task_id] for e in run.played())


def _write(file: BinaryIO, line: BaseModel) -> None:
    file.write(line.model_dump_json().encode() + b"\n")
    file.flush()


def _read(file: BinaryIO, path: Path) -> tuple[RunRecord, int]:
    """Return the run, and where its last whole line ends."""
    run, end, plays = None, 0, Counter[str]()
    for number, raw in enumerate(file, 1):
        line, where = raw.decode("utf-8-sig", errors="replace"), f"{path}, line {number}"
        if line.isspace():
            pass
        elif run is None:
            run = RunRecord(_header(line, path).config, {})
        elif _is_torn(raw):
            logger.warning("%s was cut short, and is left out", where)
            break
        else:
            episode = with_answer(_parse(EpisodeRecord, line, where), run.config.options)
            if episode.verdicts and episode.verdicts.keys() != {*run.config.rules}:
                raise DataError(f"{where} is damaged: an episode needs a verdict under each rule")
            if run.config.is_training:  # Its writers cannot know how often a task was played.
                episode = episode.model_copy(update={"sample": plays[episode.task_id]})
                plays[episode.task_id] += 1
            run.add(episode)
        end += len(raw)
    if run is None:
        raise DataError(f"{path} is empty")
    if plays:
        run = RunRecord(run.config.model_copy(update=_extent(run.episodes.values())), run.episodes)
    return run, end


def _header(line: str, path: Path) -> _Header:
    try:
        stamp = _Stamp.model_validate_json(line)
    except ValidationError:
        raise DataError(
            f"{path} is not a run of `sql-env eval`: it has no header line in UTF-8"
        ) from None
    if stamp.version > VERSION:
        raise DataError(
            f"{path} is a run of version {stamp.version}, and this sql-env reads up to version "
            f"{VERSION}. Upgrade it"
        )
    return _parse(_Header, line, f"The header of {path}")


def _parse(model: type[Model], line: str, where: str) -> Model:
    try:
        return model.model_validate_json(line, extra="ignore")
    except ValidationError as error:
        raise DataError(f"{where} is damaged: {summary(error.errors())}") from None


def _is_torn(line: bytes) -> bool:
    if line.endswith(b"\n"):
        return False
    try:
        from_json(line)
    except ValueError:
        return True
    return False
