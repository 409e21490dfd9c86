"""The table of commands. Each module imports torch and wgpu only when its command runs."""

from __future__ import annotations

import importlib.metadata
import itertools
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from wgtorch.cli.commands.bench import bench, tune
from wgtorch.cli.commands.convert import convert
from wgtorch.cli.commands.devices import devices
from wgtorch.cli.commands.export import export
from wgtorch.cli.commands.generate import generate
from wgtorch.cli.commands.inspect import inspect
from wgtorch.cli.commands.run import run
from wgtorch.cli.commands.verify import verify
from wgtorch.cli.commands.web import bundle, serve
from wgtorch.errors import WgtorchError
from wgtorch.importing import import_code

application = typer.Typer(
    help="Export PyTorch models to WebGPU, run them, and verify every layer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Command(TyperCommand):
    """Lets an option that takes several values take them all at once: `-i a.npy b.npy`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {name: p for p in self.params for name in p.opts if name.startswith("-")}
        missing = sum(p.required and p.param_type_name == "argument" for p in self.params)
        words, spread = iter(args), list[str]()
        extras: list[int] = []
        repeated = None
        for word in words:
            if word == "--":
                spread += [word, *(rest := list(words))]
                missing -= len(rest)
            elif word.startswith("-"):
                option = options.get(word)
                repeated = word if option is not None and option.multiple else None
                spread.append(word)
                if option is not None and not getattr(option, "is_flag", False):
                    spread += itertools.islice(words, 1)
            elif repeated is not None:
                extras.append(len(spread))
                spread += [repeated, word]
            else:
                spread.append(word)
                missing -= 1
        # In `-i a.npy PROGRAM`, the last word is the argument that nothing else has supplied.
        for position in extras[::-1][: max(missing, 0)]:
            del spread[position]
        return super().parse_args(ctx, spread)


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
    application.command(cls=_Command)(_command)
