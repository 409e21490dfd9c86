"""The runs that are checked: one, one for each of several sizes, or steps in a row."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.sizes import Point
from wgtorch.program import generation
from wgtorch.program.capacity import extents
from wgtorch.program.generation import Generation
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.sizing import chosen_sizes, example_sizes, odd_sizes
from wgtorch.program.state import initial_state
from wgtorch.program.steps import (
    PLACES,
    ROWS,
    SOURCE,
    START,
    Row,
    encodes_pictures,
    is_packed,
    step_inputs,
    width_of,
)
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.samples import (
    Arguments,
    flatten_inputs,
    require_sizes,
    split_arguments,
    synthetic_inputs,
)
from wgtorch.runtime.inputs import as_numbers
from wgtorch.tasks.inputs.images import is_picture, load_image

if TYPE_CHECKING:
    from wgtorch.verification.calling import SourceModel

Steps = int | Sequence[Any] | None
STEPS = 3
"""The first reads the initial state, the second what a run left, and the third what two did."""


@dataclass(frozen=True)
class Run:
    """The same inputs as the module takes them, and as the program does."""

    arguments: Arguments
    arrays: list[Array]


def chosen_arguments(
    program: Program,
    inputs: Any,
    kwargs: Mapping[str, Any] | None,
    sizes: Point | None,
    steps: Steps,
    *,
    every_size: bool,
) -> list[Arguments]:
    """Those of each run. Made-up ones are at `sizes`, or else at several or at the example's."""
    given = inputs is not None or bool(kwargs)
    require(program.state or steps is None, "this program keeps no state, so it has no steps")
    if isinstance(steps, list | tuple) and steps:
        require(not given, "give either inputs, which every step takes, or a list of steps")
        return [split_arguments(each) for each in steps]
    sound = steps is None or (isinstance(steps, int) and steps >= 1)
    require(sound, f"steps must be 1 or more, or a list of each step's inputs, not {steps!r}")
    assert isinstance(steps, int | None)
    points = [sizes] if sizes else _trial_sizes(program) if every_size else [example_sizes(program)]
    if generation.generates(program):
        require(not kwargs, "a generator takes a prompt, and no keywords")
        return [(tuple(each), {}) for each in _reading(program, inputs, sizes, steps, every_size)]
    if given:
        return [split_arguments(inputs, kwargs)] * (steps or (STEPS if program.state else 1))
    if not program.state:
        return [split_arguments(synthetic_inputs(program, sizes=point)) for point in points]
    numbered = zip(range(steps or STEPS), itertools.cycle(points))
    return [split_arguments(synthetic_inputs(program, seed, point)) for seed, point in numbered]


@contextlib.contextmanager
def prepared(
    flow: Flow, module: Any, given: Sequence[Arguments], sizes: Point | None
) -> Iterator[tuple[list[Run], SourceModel | None]]:
    """The runs with their inputs checked, and the module made ready to take them."""
    with contextlib.ExitStack() as stack:
        original, generates = None, generation.generates(flow.program)
        if module is not None:
            from wgtorch.verification.calling import SourceModel, as_step, module_arguments

            if generates:
                first = flatten_inputs(flow, *given[0])
                module = stack.enter_context(as_step(flow.program, module, first))
            original = SourceModel(flow, module)
            given = [module_arguments(flow, module, arguments) for arguments in given]
        runs = [Run(arguments, flatten_inputs(flow, *arguments)) for arguments in given]
        for run in () if generates else runs:
            require_sizes(flow, run.arrays, sizes)
        yield runs, original


def modules_by_program(model: Model, modules: Any) -> Mapping[str, Any]:
    """A torch ModuleDict does as well as a dict."""
    wanted = f"a Model's modules are a dict with any of the keys {', '.join(model.programs)}"
    require(modules is None or hasattr(modules, "items"), f"{wanted}, not {type(modules).__name__}")
    found = {} if modules is None else dict(modules.items())
    for name in found:
        require(name in model.programs, f"{wanted}, not {name!r}")
    return found


def as_state(program: Program, arrays: Sequence[Array] | None = None) -> list[Array]:
    """A run's last results, or else the initial state, as exactly what the next run reads."""
    state = []
    arrays = list(initial_state(program).values()) if arrays is None else arrays
    for each, array in zip(program.state, arrays, strict=True):
        with np.errstate(over="ignore"):
            stored = np.asarray(array).astype(program.tensor(each.read).dtype, order="C")
        state.append(stored.astype("float32", copy=False) if stored.dtype.kind == "f" else stored)
    return state


def _trial_sizes(program: Program) -> list[Point]:
    """The largest go first, so that whatever is kept from one run is wrong in the next."""
    symbols = program.sizes.values()
    points = {s.name: s.max for s in symbols}, odd_sizes(symbols), {s.name: s.min for s in symbols}
    return [point for number, point in enumerate(points) if point not in points[:number]]


def _reading(
    program: Program, prompt: Any, sizes: Point | None, steps: int | None, every_size: bool
) -> Iterator[list[Array]]:
    """A generator's inputs as it reads one text: in long pieces, and then a token at a time."""
    facts, sizes = Generation.of(program), sizes or {}
    odd, start = odd_sizes(program.sizes.values()), sizes.get(START, 1)
    sound = isinstance(start, Integral) and 1 <= start <= facts.context
    require(sound, f"size 'start' must be a whole number from 1 to {facts.context}, not {start!r}")
    require(sizes.get(ROWS, 1) == 1, "a generator is verified on one text, and so in one row")
    point = chosen_sizes(program, odd | {name: n for name, n in sizes.items() if name != START})
    past, longest = start - 1, sizes.get("length", program.sizes["length"].max)
    source = synthetic_inputs(program, sizes=point)[-1:] if SOURCE in program.input_names else []
    if prompt is not None and not source:
        require(steps is None, "a prompt is read in as many steps as it needs: leave out steps")
        (tokens,) = _prompt(facts, prompt, 2)
        stride = min(longest, max(len(tokens) // 2, 1))
        ends = [*range(stride, len(tokens) - 1, stride), len(tokens) - 1, len(tokens)]
    else:
        if encodes_pictures(program) and is_picture(prompt):
            source = [load_image(prompt, program.input_shapes[SOURCE], program.metadata)]
        elif prompt is not None:
            source = [_prompt(facts, prompt, len(program.input_shapes[SOURCE]))]
        lengths = [point["length"] if "length" in sizes else 1] * (steps or STEPS)
        if "length" not in sizes:
            wanted = [longest if every_size else program.sizes["length"].example, odd["length"]]
            for number, length in reversed(list(enumerate(wanted[: len(lengths) - 1]))):
                lengths[number] += max(min(length - 1, facts.context - past - sum(lengths)), 0)
        ends = list(itertools.accumulate(lengths))
        tokens = np.random.default_rng(0).integers(generation.vocabulary_of(program), size=ends[-1])
        for place, token in enumerate(facts.opening[past:][: len(tokens)]):
            tokens[place] = min(facts.languages.values()) if token is None else token
    require(
        past + len(tokens) <= facts.context,
        f"these steps read {past + len(tokens):,} tokens, and the context is {facts.context:,}",
    )
    pieces = np.split(tokens, sorted({*ends} - {0})[:-1])
    rows, at = list[Row](), past
    for step, piece in enumerate(pieces):
        rows.append(Row.in_turn(step, at, len(piece)))
        at += len(piece)
    free = not sizes and (prompt is None or source) and is_packed(program)
    batches = _as_in_service(program, rows) if free else [[row] for row in rows]
    total = batches[-1][-1].past + batches[-1][-1].count
    rest = facts.context, total, next(iter(source), None), width_of(program)
    for piece, batch in zip(pieces, batches, strict=True):
        arrays = step_inputs(program.input_names, piece, batch, *rest)
        if len(batch) > 1:  # The state has room for one sequence, so the other's slot is short.
            arrays[program.input_names.index(PLACES)][0, 3] = batch[0].past + 1
        yield arrays


def _as_in_service(program: Program, rows: Sequence[Row]) -> list[list[Row]]:
    """Each step's rows. The second meets what the start of a lone text never does.

    Its first token is another sequence's, whose slot is the later half of what the first step
    wrote. The rest skip ahead, to end where the shortest ring wraps. The result is no text, but
    each call is judged on the state that it finds.
    """
    if len(rows) < 2 or rows[1].count < 2:
        return [[row] for row in rows]
    first, second, *later = rows
    shared = ROWS in program.sizes and first.count >= 2
    other = [Row(1, first.count // 2 - 1, 1, -1, 2)] if shared else []
    second = second._replace(count=second.count - len(other))
    ring = min((kind.ring for kind in extents(program).values() if kind.ring), default=0)
    end = second.past + second.count
    if end <= ring < Generation.of(program).context - len(later):
        second, end = second._replace(past=ring + 1 - second.count), ring + 1
    decode = ([row._replace(past=end + number)] for number, row in enumerate(later))
    return [[first], [*other, second], *decode]


def _prompt(facts: Generation, prompt: Any, rank: int) -> Array:
    """A batch of one, from what `Generator.generate` takes."""
    if isinstance(prompt, str):
        from wgtorch.tasks.text import Tokenizer

        require(facts.tokenizer, "this program has no tokenizer: give token ids")
        assert facts.tokenizer is not None
        prompt = Tokenizer(facts.tokenizer).encode(prompt)
    array = as_numbers(prompt, "the prompt")
    array = array[None] if array.ndim < rank else array
    sound = array.ndim == rank and len(array) == 1 and array.size
    require(sound, f"the prompt must be one text, or one row of ids or features: {array.shape}")
    return array
