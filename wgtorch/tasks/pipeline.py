"""From a text, a recording or a photograph to the answer that a program's task gives."""

from __future__ import annotations

import threading
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from wgtorch.errors import require
from wgtorch.program import generation
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.vision import sees
from wgtorch.tasks.looking import takes_a_picture
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Task

if TYPE_CHECKING:
    from wgtorch.runtime.gpu.device import DeviceChoice


class Pipeline:
    """A program with its task, loaded on a device. It needs neither torch nor transformers.

    Threads may share one: their calls take turns.
    """

    def __init__(self, program: Program | Model, device: DeviceChoice = None) -> None:
        problem = f"expected a Program, not {type(program).__name__}: wgtorch.load reads one"
        require(isinstance(program, Program | Model), problem)
        self.program, self.task = program, task_of(program)
        self._session = Session.open(program, device, self.task.forms)
        self._turn = threading.RLock()

    def __call__(self, given: Any, **options: Any) -> Any:
        """The answer for a text, a recording or a picture, or a list of them for a list.

        A list runs in batches, and a tuple of two texts is a pair, such as a query and a passage.
        An embedder puts `prompt`, or the model's own prompt called `prompt_name`, before a text.
        A recording is a file or `(samples, rate)`, and a picture a file or a PIL image. The answer
        is the `top` labels, spans, an embedding, a transcript in a `language`, a PIL image, the
        boxes that score above `threshold`, a picture's features, or its mask or depth as an array
        of its own height and width. `progress` is told of a picture's tiles.

        CLIP, SigLIP and NLI models score the `labels` of the call, each put in `template` at its
        `{}`. With `multi_label`, an NLI model scores each by itself. Without labels, CLIP gives an
        embedding, and `embed="text"` or `"picture"` says which a string is.

        A reader takes `(question, context)`, and gives the `top` spans of the context.
        SAM takes a picture with `points` and `negative_points`, each a list of `(x, y)`, or a `box`
        of `(left, top, right, bottom)`. It gives a mask, as booleans of the picture's size.

        A diffusion model makes a PIL image of a text, with `steps`, `guidance`, `negative_prompt`,
        and `seed` or `latents`. It calls `progress` and `preview` after each step. A voice gives
        `(samples, rate)`, with `seed`, `speaker` and `speed`.

        Whisper also takes `task="translate"`, an initial `prompt`, and `timestamps="segment"` or
        `"word"` for a list of those, each with `start`, `end` and `text`.
        """
        top: Any = 0 if options.get("top") is None else options["top"]
        threshold = options.get("threshold", 0)
        require(isinstance(top, Integral) and int(top) >= 0, f"top must be 0 or more, not {top!r}")
        require(isinstance(threshold, Real), f"threshold must be a number, not {threshold!r}")
        for name in ("progress", "preview"):
            told = options.get(name)
            require(told is None or callable(told), f"{name} must be a function, not {told!r}")
        options = self.task.taken(options)
        with self._turn:
            if isinstance(given, list):
                return self.task.gather(self.task.run_all(self._session, given, **options))
            return self.task.run(self._session, given, **options)

    @property
    def truncated(self) -> int:
        """How many texts it has cut so far. Only a model whose own library cuts them does so."""
        return sum(each.truncated for each in (self._session, *self._session.programs.values()))

    @property
    def tokens_read(self) -> int:
        """How many tokens of texts it has read so far."""
        return self._session.tokens_read

    def close(self) -> None:
        """Free the GPU memory. Closing twice is harmless."""
        with self._turn:
            self._session.close()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def task_of(program: Program | Model) -> Task:
    """The program's task, if it is one that a pipeline can carry out."""
    Task.require_known(program.metadata)
    task = Task.of(program)
    require(
        task or not (generation.generates(program) or sees(program)),
        "this program generates text: use `wgtorch generate` or wgtorch.Generator",
    )
    require(task, "this program records no task: export it with --task, or give it arrays")
    assert task is not None
    task.check(program)
    require(
        task.reads != "image"
        or task.programs
        or generation.generates(program)
        or takes_a_picture(program.input_shapes),
        "this program takes no picture, and has no tokenizer or sample rate: export it with "
        "--tokenizer, or with --task and rate=",
    )
    return task
