"""How every command reads its words, where typer's way is not what people type."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperGroup

from wgtorch.cli.destinations import check_destinations
from wgtorch.environment import user_path
from wgtorch.errors import require

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")
"""Neither `-5` nor `-very cold` is one."""
_TAKES_PATHS = re.compile(r"FILE|DIR|PATH|MODEL|\.json")
"""In an option's metavar. Every positional argument is a path."""


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """An option that takes several values takes them all at once: `-i a.npy b.npy`."""
        options = {name: p for p in self.params for name in p.opts if name.startswith("-")}
        valued = {name: p for name, p in options.items() if not getattr(p, "is_flag", False)}
        missing = sum(p.required and p.param_type_name == "argument" for p in self.params)
        words, repeated = iter(args), None
        read: list[tuple[str | None, str]] = []
        """Each value with its option. Arguments have None, and switches an empty one."""
        extras: list[int] = []
        for word in words:
            name, equals, value = word.partition("=")
            if word == "--":
                read += [("", word), *((None, rest) for rest in words)]
            elif name in valued:
                repeated = name if valued[name].multiple else None
                given = value if equals else next(words, None)
                read.append(("", name) if given is None else (name, given))
            elif word[:2] in valued and (repeated is None or _FLAG.match(word)):
                repeated = None
                read.append((word[:2], word[2:]))
            elif _FLAG.match(word):
                repeated = None
                read.append(("", word))
            else:
                extras += [len(read)] * (repeated is not None)
                read.append((repeated, word))
        # In `-i a.npy PROGRAM`, the last word is the argument that nothing else has supplied.
        missing -= sum(option is None for option, _ in read)
        for position in extras[::-1][: max(missing, 0)]:
            read[position] = None, read[position][1]
        spread = []
        for option, word in read:
            if option is None or (option and _takes_paths(valued[option])):
                require(word, f"{option or 'an argument'} is empty, where a path should be")
                word = _with_home(word)
            else:  # `"$(cat notes.txt)"` brings the file's byte order mark along.
                word = word.removeprefix("\ufeff")
            spread += [option, word] if option else [word]
        return super().parse_args(ctx, spread)

    def invoke(self, ctx: Any) -> Any:
        given = ((each, ctx.params.get(each.name)) for each in self.params if _takes_paths(each))
        check_destinations(
            [
                (option, str(path))
                for option, value in given
                for path in (value if isinstance(value, list | tuple) else [value])
                if isinstance(path, str | Path)
            ]
        )
        return super().invoke(ctx)


def _takes_paths(option: Any) -> bool:
    return option.param_type_name == "argument" or bool(_TAKES_PATHS.search(option.metavar or ""))


def _with_home(word: str) -> str:
    """Shells leave the `~` of `--output=~/x` and `hf:~/x`, and those of Windows leave them all."""
    match = re.fullmatch(r"(\w+[=:]|)((?:\.[/\\])?~.*)", word, re.DOTALL)
    return f"{match[1]}{user_path(match[2])}" if match else word


def _with_bare_switches(parameters: list[Any]) -> list[Any]:
    """Help would show `--fp16 <bool>`, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters
