"""Only each row's last token is scored, so after the last attention the others need no work."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from wgtorch.ops import pointwise, quantized
from wgtorch.ops.core.sizes import varies
from wgtorch.program.contents import Call, Entry, Scalar, Tensor, numbers_in
from wgtorch.program.inference import with_defaults
from wgtorch.program.model import Program
from wgtorch.program.passes import remove_dead_code
from wgtorch.program.steps import ROWS, TOKENS, is_packed

_LINEARS = ("aten.linear.default", quantized.LINEAR)
_POINTWISE = {*pointwise.TABLE, "_to_copy", "clamp", "gelu"}


def picked_early(step: Program) -> Program:
    """A packed step that picks those tokens before its last layer's products, and not after.

    Its memory plan is out of date.
    """
    picks = (call for call in reversed(step.chain) if call.name == "aten.index.Tensor")
    pick = next(picks, None)
    if not (is_packed(step) and pick and _picks_tokens(step, pick)):
        return step
    at = step.chain.index(pick)
    if not (moved := _movable(step, at)):
        return step

    values = list(step.values)
    length, rows = (step.tensor(pick.args[n]).shape[1] for n in (0, -1))

    def add(entry: Entry) -> int:
        values.append(entry)
        return len(values) - 1

    # The one row of a step ends where the step does, and a slice takes no dispatch.
    last = tuple(add(Scalar(number)) for number in (1, length - 1, length, 1))
    name, how = ("aten.slice_copy.Tensor", last) if rows == 1 else (pick.name, pick.args[1:-1])
    made = [call.args[-1] for call in moved]
    read = (index for call in moved for index in step.reads(call) if index not in made)
    given = [index for index in dict.fromkeys(read) if step.tensor(index).data is None]
    own = {
        index: add(Tensor((1, rows, step.tensor(index).shape[2]), step.tensor(index).dtype))
        for index in (*given, *made)
    }
    own[pick.args[0]] = pick.args[-1]
    chain = list(step.chain[:at])
    chain += [Call(name, (index, *how, own[index]), pick.source) for index in given]
    chain += [replace(c, args=tuple(own.get(i, i) for i in c.args)) for c in moved]
    chain += step.chain[at + 1 :]
    return remove_dead_code(replace(step, chain=tuple(chain), values=tuple(values)))


def _movable(step: Program, at: int) -> list[Call]:
    """The products that only the pick at this position needs, and the calls in between."""
    wanted, calls = {step.chain[at].args[0]}, []
    whole = {*step.kept_ids, *(i for call in step.chain[at + 1 :] for i in step.reads(call))}
    for call in reversed(step.chain[:at]):
        if call.args[-1] in wanted and call.args[-1] not in whole and _is_tokenwise(step, call):
            calls.append(call)
            wanted.update(step.reads(call))
        else:
            whole.update(step.reads(call))
    moved: dict[int, Call] = {}
    for call in reversed(calls):
        if call.name in _LINEARS or not moved.keys().isdisjoint(step.reads(call)):
            moved[call.args[-1]] = call
    return list(moved.values())


def _is_by_token(step: Program, index: int) -> bool:
    shape = step.tensor(index).shape
    return len(shape) == 3 and shape[:2] == step.input_shapes[TOKENS] and not varies(shape[2])


def _picks_tokens(step: Program, call: Call) -> bool:
    """Whether it is `x[:, lasts]`."""
    x, result = step.tensor(call.args[0]), step.tensor(call.args[-1])
    _, indices = _options(step, call)
    along = [index is not None for index in indices] == [False, True]
    picked = result.shape == (1, step.input_shapes[ROWS][0], *x.shape[2:])
    return along and picked and x.dtype == result.dtype and _is_by_token(step, call.args[0])


def _is_tokenwise(step: Program, call: Call) -> bool:
    """Whether each token's result depends on that token alone, and not on its place."""
    reads = step.reads(call)
    weights = [step.tensor(index) for index in reads if step.tensor(index).data is not None]
    varied = [index for index in reads if step.tensor(index).data is None]
    if step.writes(call) != call.args[-1:] or not _is_by_token(step, call.args[-1]):
        return False
    if call.name in _LINEARS:
        return varied == [call.args[0]] and _is_by_token(step, call.args[0])
    literals = (step.values[index] for index in call.args[:-1] if index not in reads)
    sized = varies(*(number for entry in literals for number in numbers_in(entry)))
    shared = all(weight.size == weight.shape[-1] for weight in weights if weight.shape)
    if sized or not shared or not all(_is_by_token(step, index) for index in varied):
        return False
    if call.name in ("aten.mean.dim", "aten.slice_copy.Tensor"):
        return _options(step, call)[1] in (-1, 2, [-1], [2])
    if call.name in ("aten.layer_norm.default", "aten.rms_norm.default"):
        return len(_options(step, call)[1]) == 1
    return call.name.startswith("aten.") and call.name.split(".")[1] in _POINTWISE


def _options(step: Program, call: Call) -> list[Any]:
    return with_defaults(call.name, step.arguments(call, {i: i for i in step.reads(call)}))
