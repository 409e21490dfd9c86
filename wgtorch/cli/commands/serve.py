"""`wgtorch serve`: a program behind OpenAI's API, or a bundle's files."""

from __future__ import annotations

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from wgtorch.cli.console import remark, say
from wgtorch.cli.options.panels import Panel
from wgtorch.cli.options.running import DeviceOption
from wgtorch.cli.progress import step
from wgtorch.cli.summary import typed
from wgtorch.environment import readable
from wgtorch.errors import WgtorchError, require
from wgtorch.program.generation import Generation, generates
from wgtorch.program.loading import load
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.vision import sees, step_of
from wgtorch.tasks.task import Task

_BATCH, _QUEUE, _BODY_MIB, _PICTURES_MIB = 4, 64, 4, 16
_of_api = Panel("For a program")


def serve(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="PROGRAM|DIR", help="A generator or an embedder, or a site with a bundle."
        ),
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    name: Annotated[
        str | None, _of_api("The model's id. Default: the program's folder.", "NAME")
    ] = None,
    batch: Annotated[
        int | None, _of_api(f"Replies that run together. Default: {_BATCH}.", "N", min=1)
    ] = None,
    context: Annotated[
        int | None, _of_api("Tokens for each reply, with its prompt. Default: as exported.", "N")
    ] = None,
    max_queue: Annotated[
        int | None, _of_api(f"Requests that may wait. Default: {_QUEUE}.", "N", min=0)
    ] = None,
    max_body: Annotated[
        int | None,
        _of_api(
            f"The largest request. Default: {_BODY_MIB}, or {_PICTURES_MIB} for a model that sees.",
            "MIB",
            min=1,
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, _of_api("A name that clients call this machine by.", "NAME")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _of_api("A site that may call, such as http://localhost:5173.", "URL")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Serve a generator or an embedder with OpenAI's API, or a bundle to the browser."""
    from wgtorch.web.folder import MANIFEST, find_bundles

    require(source.exists(), f"{source}: no such folder")
    is_program = source.is_file() or any(source.glob("program*.json"))
    program, why = None, "Only a language model or an embedder is served as it is"
    try:
        program = load(source) if is_program and not (source / MANIFEST).exists() else None
    except WgtorchError as error:
        why += f", and this cannot be read: {error}"
    if program is None or not _has_an_api(program):
        bundles = find_bundles(source) if source.is_dir() else []
        found = "is a program, not a bundle" if is_program else f"holds no bundle's {MANIFEST}"
        bundling = f"wgtorch bundle {typed(source) if is_program else 'PROGRAM'} -o site"
        require(bundles, f"{source} {found}. Run `{bundling}`, and serve that. {why}")
        options = (name, batch, context, max_body, allow_host, allow_origin, max_queue is not None)
        require(not any(options), f"{source} is a bundle, which takes only --host and --port")
        _serve_bundles(source, bundles, host, port)
        return

    from wgtorch.server.guards import Access
    from wgtorch.server.listening import Server
    from wgtorch.tasks.generation.generator import Generator
    from wgtorch.tasks.pipeline import Pipeline

    folder = (source if source.is_dir() else source.parent).resolve()
    writes = sees(program) or generates(program)
    require(writes or not (batch or context), "--batch and --context need a generator")
    with closing(Server(host, port)) as server:
        with step("Compiling"):
            model: Generator | Pipeline
            if writes:
                model = Generator(program, device, context=context, batch=batch or _BATCH)
            else:
                model = Pipeline(program, device)
        running = model.batch if isinstance(model, Generator) else 1
        access = Access(
            hosts=tuple(allow_host or ()),
            origins=tuple(origin.rstrip("/") for origin in allow_origin or ()),
            body_bytes=(max_body or (_PICTURES_MIB if sees(program) else _BODY_MIB)) * 2**20,
            requests=running + (_QUEUE if max_queue is None else max_queue),
        )
        with model, suppress(KeyboardInterrupt):
            say(f"Serving {source} at {server.url} (Ctrl-C stops)")
            if not server.is_private:
                note = "Any machine that reaches this one can use the model, with no key."
                remark(note, "yellow")
            server.serve(model, readable(name or folder.name), access)


def _has_an_api(program: Program | Model) -> bool:
    from wgtorch.tasks.embedding import Embedding

    if sees(program) or generates(program):
        facts = Generation.of(step_of(program))
        require(facts.tokenizer, "this program has no tokenizer: export with one")
        return Task.of(program) is None
    return isinstance(Task.of(program), Embedding)


def _serve_bundles(folder: Path, bundles: list[Path], host: str, port: int) -> None:
    from wgtorch.web.server import Server

    with Server(folder, host, port) as server, suppress(KeyboardInterrupt):
        say(f"Serving {folder} at {server.url} (Ctrl-C stops)")
        for inner in bundles:
            if inner != folder:
                address = quote(os.fsencode(inner.relative_to(folder).as_posix()))
                say(f"A bundle is at {server.url}{address}/")
        if not server.is_private:
            note = "Other machines can read this folder. Their browsers need HTTPS for WebGPU."
            remark(note, "yellow")
        server.serve_forever()
