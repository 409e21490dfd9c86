"""The `wgtorch` command. Exit status: 0 fine, 1 a check failed, 2 bad input or usage."""

from __future__ import annotations

from collections.abc import Sequence

from wgtorch.cli.application import application
from wgtorch.cli.diagnostics import plain_warnings, report
from wgtorch.cli.streams import tolerant_streams
from wgtorch.environment import variable
from wgtorch.errors import WgtorchError
from wgtorch.extras import explain_missing
from wgtorch.interpreter import with_deep_stack

_BAD_INPUT = 2
_INTERNAL_ERROR = 70
"""A fault of ours must not pass for a failed check, or for the user's mistake."""


@with_deep_stack
def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    with tolerant_streams():
        return _run(arguments)


def _run(arguments: Sequence[str] | None) -> int:
    try:
        with plain_warnings():
            application(arguments, prog_name="wgtorch")
    except SystemExit as finished:
        if isinstance(finished.code, int | None):
            return finished.code or 0
        report("error", finished.code)
        return _BAD_INPUT
    except Exception as error:
        if variable("WGTORCH_TRACEBACK"):
            raise
        if (explanation := _explain(error)) is not None:
            report("error", explanation)
            return _BAD_INPUT
        advice = "This is a bug in wgtorch. Set WGTORCH_TRACEBACK=1 to see where."
        report("internal error", f"{type(error).__name__}: {error}\n{advice}")
        return _INTERNAL_ERROR
    return 0


def _explain(error: Exception) -> object:
    if isinstance(error, ModuleNotFoundError):
        return explain_missing(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    return error if isinstance(error, WgtorchError | OSError) else None
