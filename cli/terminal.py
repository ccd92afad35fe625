"""Output for people. Results go to stdout; progress, warnings and errors go to stderr."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")


def console(*, stderr: bool = False) -> "Console":
    """Return a console that prints text as it is: `[dbo].[orders]` is not markup."""
    from rich.console import Console

    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = 10_000  # A pipe has no edge at which to wrap or cut.
    return result


@dataclass(frozen=True, slots=True)
class ProgressBar:
    """Moves the bar that `progress_bar` shows."""

    _update: Callable[..., None]

    def advance(self, amount: int = 1) -> None:
        self._update(advance=amount)

    def through(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, and advance after each."""
        for item in items:
            yield item
            self.advance()

    def update(self, done: int, total: int | None = None, description: str | None = None) -> None:
        self._update(completed=done, total=total, description=description)


@contextmanager
def progress_bar(
    description: str, total: int | None = None, *, unit: Literal["items", "bytes"] = "items"
) -> Iterator[ProgressBar]:
    """Show a bar on stderr while the block runs, if stderr is a terminal."""
    from rich import progress

    stderr = console(stderr=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if unit == "bytes" else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        disable=not stderr.is_terminal,
    ) as bar:
        yield ProgressBar(partial(bar.update, bar.add_task(description, total=total)))
