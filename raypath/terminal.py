"""Prints progress to standard error and results to standard output. Users' text is never read as markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_LOG_EVERY_S = 60

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


@contextmanager
def progress_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar, and yields a function to call with the amount done.

    Without a terminal, it prints a line a minute.
    """
    columns = TextColumn("{task.description:<32}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=err, refresh_per_second=4) as bar:
        bar.add_task(title, total=total)
        task = bar.tasks[0]
        logged_at_s = 0.0

        def show(done: float) -> None:
            nonlocal logged_at_s
            bar.update(task.id, completed=done)
            if not err.is_terminal and (task.elapsed or 0) - logged_at_s > _LOG_EVERY_S:
                logged_at_s = task.elapsed or 0
                err.print(f"{title}: {task.percentage:.0f}%")

        yield show
