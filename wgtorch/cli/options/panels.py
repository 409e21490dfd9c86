"""Options that `--help` lists together, under a title."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import typer


@dataclass(frozen=True)
class Panel:
    title: str

    def __call__(self, help: str, metavar: str | None = None, *flags: str, **more: Any) -> Any:
        """Without a flag, the option is named after its parameter."""
        return typer.Option(*flags, help=help, metavar=metavar, rich_help_panel=self.title, **more)
