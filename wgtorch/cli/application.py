"""The table of commands. Each module imports torch and wgpu only when its command runs."""

from __future__ import annotations

import importlib.metadata
from typing import Annotated

import typer

from wgtorch.cli.commands.bench import bench, tune
from wgtorch.cli.commands.bundle import bundle
from wgtorch.cli.commands.convert import convert
from wgtorch.cli.commands.devices import devices
from wgtorch.cli.commands.export import export
from wgtorch.cli.commands.generate import generate
from wgtorch.cli.commands.inspect import inspect
from wgtorch.cli.commands.run import run
from wgtorch.cli.commands.serve import serve
from wgtorch.cli.commands.verify import verify
from wgtorch.cli.parsing import Command, Group
from wgtorch.errors import WgtorchError
from wgtorch.importing import import_code

application = typer.Typer(
    cls=Group,
    help="Export PyTorch models to WebGPU, run them, and verify every layer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"wgtorch {importlib.metadata.version('wgtorch')}")
        raise typer.Exit


@application.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    imports: Annotated[
        list[str] | None,
        typer.Option(
            "--import",
            metavar="FILE.py|MODULE",
            help="Run this code first, to register operators of your own.",
        ),
    ] = None,
) -> None:
    for where in imports or ():
        try:
            import_code(where)
        except WgtorchError:
            raise
        except Exception as error:
            raise WgtorchError(f"cannot import {where}: {type(error).__name__}: {error}") from error


_COMMANDS = export, run, generate, verify, convert, inspect, bench, tune, devices, bundle, serve
for _command in _COMMANDS:
    application.command(cls=Command)(_command)
