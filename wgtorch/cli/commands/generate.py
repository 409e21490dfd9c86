"""`wgtorch generate`: a prompt continued or answered, or a chat."""

from __future__ import annotations

import contextlib
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from wgtorch.cli.array_files import holds_arrays
from wgtorch.cli.commands.transcribe import check_subtitles, transcribe
from wgtorch.cli.console import messages, remark
from wgtorch.cli.input_files import read_inputs
from wgtorch.cli.options.panels import Panel
from wgtorch.cli.options.running import DeviceOption, JsonOption, ProgramArgument
from wgtorch.cli.progress import step
from wgtorch.cli.replies import show_reply
from wgtorch.cli.text_files import read_json
from wgtorch.errors import WgtorchError, require
from wgtorch.program.generation import Generation
from wgtorch.program.loading import load
from wgtorch.program.steps import SOURCE, encodes_pictures
from wgtorch.program.vision import sees, step_of
from wgtorch.runtime.inputs import input_ports
from wgtorch.tasks.task import Task

if TYPE_CHECKING:
    from wgtorch.tasks.generation.generator import Generator


_setting = Panel("In place of the model's own")
_shaping = Panel("The reply")


def generate(
    program: ProgramArgument,
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="Without one, a chat on standard input. For a recording, the text before it.",
        ),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--input-file",
            "-i",
            metavar="FILE",
            help="A recording, pictures, or an array.",
        ),
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system message of a chat model.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    language: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="Of speech (default: detect it), or to translate into."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of speech: transcribe, or translate.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Subtitles to write: .srt or .vtt."),
    ] = None,
    timestamps: Annotated[
        str | None,
        typer.Option(metavar="UNIT", help="Of speech: segment (as with -o), or word."),
    ] = None,
    max_new_tokens: Annotated[int | None, _setting("The longest reply.", "N")] = None,
    temperature: Annotated[float | None, _setting("0 is greedy.", "T")] = None,
    top_k: Annotated[int | None, _setting("Draw from this many tokens.", "N")] = None,
    top_p: Annotated[float | None, _setting("Draw from this much probability.", "P")] = None,
    repetition_penalty: Annotated[float | None, _setting("1 is none.", "FACTOR")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat a draw.")] = None,
    num_beams: Annotated[int | None, _setting("Search with this many beams.", "N")] = None,
    context: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most tokens of prompt and reply. Default: export's."),
    ] = None,
    source_language: Annotated[
        str | None, typer.Option(metavar="CODE", help="Of a text to translate.")
    ] = None,
    stop: Annotated[list[str] | None, _shaping("End before this text. Repeatable.", "TEXT")] = None,
    schema: Annotated[Path | None, _shaping("A JSON schema for the reply.", "FILE")] = None,
    regex: Annotated[str | None, _shaping("What the reply must match.", "PATTERN")] = None,
    tools: Annotated[Path | None, _shaping("A JSON list of tools to offer.", "FILE")] = None,
    tool_choice: Annotated[str | None, _shaping("required, or a tool's name.", "NAME")] = None,
    logprobs: Annotated[int | None, _shaping("Add to --json, with N alternatives.", "N")] = None,
    logit_bias: Annotated[list[str] | None, _shaping("Add to a token's logit.", "ID=BIAS")] = None,
    presence_penalty: Annotated[float | None, _shaping("For a token used before.", "X")] = None,
    frequency_penalty: Annotated[float | None, _shaping("For each earlier use.", "X")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate text from a program that `export --generate` wrote."""
    from wgtorch.tasks.generation.generator import Generator
    from wgtorch.tasks.inputs.audio import Recording
    from wgtorch.tasks.pipeline import task_of
    from wgtorch.tasks.session import Session
    from wgtorch.tasks.transcript import Transcript

    with step("Loading"):
        loaded = step_of(whole := load(program))
    pictures = (files or []) if sees(whole) else []
    require(pictures or len(files or ()) <= 1, "this model reads one file: give -i once")
    require(not (pictures and raw), "pictures go in a chat: leave out --raw")
    file = files[0] if files and not pictures else None
    text_only = "this model has no encoder, and reads no picture or recording: give only --prompt"
    require(file is None or SOURCE in loaded.input_shapes, text_only)
    looks = encodes_pictures(loaded)
    facts = Generation.of(loaded)
    require(facts.tokenizer, "this program has no tokenizer: export it with one")
    chats = bool(facts.tokenizer and facts.tokenizer.chat_template) and not raw and not file
    hears = len(loaded.input_shapes.get(SOURCE, ())) > 2
    medium = "picture" if looks else "recording"
    require(file or not hears, f"this model takes a {medium}, not a text: give -i FILE")
    recorded = file is not None and not looks and not holds_arrays(file)
    require(recorded or prompt is None or file is None, "give --prompt or -i, not both")
    require(recorded or output is None, "-o writes the subtitles of a recording: give one with -i")
    require(recorded or not timestamps, "--timestamps is for a recording: give one with -i")
    if output is not None:
        check_subtitles(output)
    require(chats or system is None, "--system needs a chat model, without --raw")
    require(chats or file or prompt is not None, "this is no chat: give --prompt or -i")
    if chats and prompt is None:
        require(sys.stdin and not sys.stdin.closed, "standard input is closed: give --prompt")
    given: Any = prompt
    if recorded:
        require(Task.of(loaded), "this model reads no recordings: give --prompt, or -i with a .npy")
    elif looks and file is not None and not holds_arrays(file):
        given = file
    elif file is not None:
        source = [port for port in input_ports(loaded) if port.name == SOURCE]
        (given,) = read_inputs([file], source, loaded.metadata)
    changes = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "num_beams": num_beams,
        "repetition_penalty": repetition_penalty,
    }
    facts.settings.changed(changes)  # A mistake is found before the wait for the device.
    usual = facts.settings.usual_temperature(num_beams)
    settings: dict[str, Any] = {"temperature": usual, "seed": seed}
    settings |= {name: value for name, value in changes.items() if value is not None}
    settings |= {"language": language, "task": task}
    asked = {
        "source_language": source_language,
        "stop": stop or None,
        "schema": schema and read_json(schema, "schema"),
        "regex": regex,
        "tools": tools and read_json(tools, "tools"),
        "tool_choice": tool_choice,
        "logprobs": logprobs,
        "logit_bias": dict(map(_bias, logit_bias)) if logit_bias else None,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
    }
    asked = {name: value for name, value in asked.items() if value is not None}
    require(
        not (recorded and asked),
        f"a recording takes no --{min(asked, default='')}".replace("_", "-"),
    )
    require(chats or not (tools or tool_choice), "--tools needs a chat model, without --raw")
    require(as_json or logprobs is None, "--logprobs needs --json")
    settings |= asked
    if recorded:
        transcript = cast(Transcript, task_of(loaded))
        with step("Reading"):
            recording = Recording(file, transcript.rate or 0)
        with recording:
            with step("Compiling"):
                session = Session(loaded, Generator(loaded, device, context=context))
            with contextlib.closing(session):
                dictation = transcript.dictation(session)
                timestamps = "segment" if output and timestamps is None else timestamps
                request = dictation.request(prompt=given, timestamps=timestamps, **settings)
                transcribe(dictation, recording, request, output, as_json)
        return
    with step("Compiling"):
        generator = Generator(whole, device, context=context)
    with generator:
        if not chats:
            show_reply(generator.complete(given, **settings), as_json)
            return
        said = [] if system is None else [{"role": "system", "content": _message(system)}]
        if prompt is None:
            _chat(generator, said, pictures, settings, as_json)
        else:
            said.append(_asked(_message(prompt), pictures))
            show_reply(generator.chat(said, **settings), as_json)


def _chat(
    generator: Generator,
    opening: list[dict[str, Any]],
    pictures: list[Path],
    settings: dict[str, Any],
    as_json: bool,
) -> None:
    """At a terminal, Ctrl-C stops only the reply, and a message that is refused only itself."""
    typed, said = sys.stdin.isatty(), opening
    if typed:
        remark("Ctrl-C stops a reply, /new starts again, and Ctrl-D leaves.")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="strict")
    while True:
        try:
            line = _message(messages.input("[bold]> [/]" if typed else ""))
        except EOFError:
            return
        except UnicodeDecodeError:
            raise WgtorchError("standard input is not UTF-8 text") from None
        if line == "/new":
            said = opening
        elif line:
            asked = [*said, _asked(line, pictures if said is opening else [])]
            try:
                show_reply(reply := generator.chat(asked, **settings), as_json, stoppable=typed)
                said = [*asked, reply.message]
            except WgtorchError as error:
                if not typed:
                    raise
                remark(f"{error}\n/new starts again.", "red")


def _asked(text: str, pictures: list[Path]) -> dict[str, Any]:
    from wgtorch.tasks.generation.rehearsal import asking

    return asking(pictures, text) if pictures else {"role": "user", "content": text}


def _message(text: str) -> str:
    """As the bundled page sends it too."""
    return text.removeprefix("\ufeff").strip()


def _bias(given: str) -> tuple[int, float]:
    token, _, amount = given.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise WgtorchError(f"--logit-bias takes ID=BIAS, such as 42=-5, not {given!r}") from None
