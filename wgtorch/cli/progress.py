"""What a command shows while it works."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from wgtorch.cli.console import messages, plain


@contextmanager
def step(text: str) -> Iterator[Callable[[int, int], None]]:
    """Show a long step while it runs. It yields a function that takes (done, total).

    A terminal gets a spinner. A step that took a while leaves its time.
    """
    spinner = SpinnerColumn("line" if messages.options.ascii_only else "dots")
    columns = spinner, TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(
        *columns,
        console=messages,
        transient=True,
        redirect_stdout=False,
        disable=not messages.is_terminal,
    )
    label, start = plain(text).plain, time.perf_counter()
    task = progress.add_task(label, total=None)
    with progress:
        yield lambda done, total: progress.update(task, description=f"{label} {done}/{total}")
    if (seconds := time.perf_counter() - start) >= 1:
        messages.print(plain(f"{label}: {seconds:.1f} s", "dim"), soft_wrap=True)
