"""A progress bar on stderr, if that is a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from attrs import frozen
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from stepcheck.files.errors import printable


@frozen
class Bar:
    _progress: Progress
    _task: TaskID

    def __call__(self, completed: float) -> None:
        if not self._progress.disable:
            self._progress.update(self._task, completed=completed)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Both streams may be one terminal, where other output must not land on the bar's line."""
        if self._progress.disable:
            yield
            return
        self._progress.stop()
        yield
        self._progress.start()


@contextmanager
def bar(label: str, total: float | None) -> Iterator[Bar]:
    """Without a total, it counts steps."""
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(text_format_no_percentage="{task.completed:,} steps"),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_interactive,
    ) as progress:
        yield Bar(progress, progress.add_task(printable(label), total=total))
