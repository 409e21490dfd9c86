"""What a command shows while it works: a bar in a terminal, and plain lines anywhere else."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Annotated

import typer
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from wgtorch.cli.console import messages, plain, remark
from wgtorch.cli.diagnostics import only_ours
from wgtorch.stages import Listener, listening, report_stage

VerboseOption = Annotated[
    bool,
    typer.Option("--verbose", "-v", help="Show every decision, and other libraries' messages."),
]
LONGEST_SILENCE = 30
"""Seconds, before a log is told that a stage is still going."""


@contextmanager
def step(text: str) -> Iterator[Callable[[int, int], None]]:
    """One of a command's steps, which leaves its time if it was slow. It takes (done, total)."""
    start = time.perf_counter()
    with _bar() if messages.is_terminal else _lines(announce=False) as show:
        show(text, 0, None)
        yield partial(show, text)
    if (seconds := time.perf_counter() - start) >= 1:
        remark(f"{text}: {seconds:.1f} s")


@contextmanager
def stages(first: str, verbose: bool) -> Iterator[None]:
    """All of a command's work, with each stage that is reported meanwhile."""
    display = _bar() if messages.is_terminal and not verbose else _lines(announce=True)
    with display as show, listening(show), nullcontext() if verbose else only_ours():
        report_stage(first)
        yield


@contextmanager
def _bar() -> Iterator[Listener]:
    progress = Progress(
        SpinnerColumn("line" if messages.options.ascii_only else "dots"),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=messages,
        transient=True,
        redirect_stdout=False,
    )
    task = progress.add_task("", total=None)

    def show(stage: str, done: int, total: int | None) -> None:
        # `update` cannot take a total away, and a full bar would stop the clock.
        progress.tasks[0].total = total if done < (total or 0) else None
        progress.update(task, description=plain(_counted(stage, done, total)).plain, completed=done)

    with progress:
        yield show


@contextmanager
def _lines(*, announce: bool) -> Iterator[Listener]:
    start = spoke = time.monotonic()
    current, seen, finished = "", set[str](), threading.Event()

    def log(text: str) -> None:
        nonlocal spoke
        spoke = time.monotonic()
        remark(text)

    def show(stage: str, done: int, total: int | None) -> None:
        nonlocal current
        current = _counted(stage, done, total)
        if announce and stage not in seen:
            seen.add(stage)
            log(stage)

    def remind() -> None:
        while not finished.wait(spoke + LONGEST_SILENCE - time.monotonic()):
            if time.monotonic() >= spoke + LONGEST_SILENCE:
                log(f"{current} ({time.monotonic() - start:.0f} s)")

    (reminder := threading.Thread(target=remind, daemon=True)).start()
    try:
        yield show
    finally:
        finished.set()
        reminder.join()


def _counted(stage: str, done: int, total: int | None) -> str:
    return f"{stage} {done}/{total}" if total else stage
