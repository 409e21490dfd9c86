"""For tests of programs whose sizes vary. The oracle is the specialised program, run by torch."""

import numpy as np

from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size
from wgtorch.program.validation import validate
from wgtorch.reference.evaluation import evaluate
from wgtorch.reference.flow import Flow
from wgtorch.runtime.gpu.runner import POISON


def size(name, low, high, example=None):
    return Size.of(Symbol(name, low, high, example or (low + high) // 2))


def points(program, random, count=2):
    """The largest, then the smallest, then some between."""
    symbols = program.sizes.values()
    between = [
        {s.name: int(random.integers(s.min, s.max + 1)) for s in symbols} for _ in range(count)
    ]
    return [{s.name: s.max for s in symbols}, {s.name: s.min for s in symbols}, *between]


def poison(runner):
    """Fill all but the weights with NaN, so that nothing can be left over from an earlier run."""
    for index, buffer in enumerate(runner.plan.buffers):
        if buffer.role in ("input", "scratch", "output"):
            runner._loaded.write(index, np.full(buffer.size // 4, POISON, np.uint32))


def results_in_torch(fixed, inputs):
    """In float64. Validation shows that the shapes are those of a program that never varied."""
    validate(fixed)
    tensors = Flow(fixed).start(inputs)
    for call in fixed.chain:
        written = fixed.writes(call)
        results = evaluate(
            call.name, fixed.arguments(call, tensors), fixed.tensor(written[0]).dtype
        )
        tensors.update(zip(written, results, strict=True))
    return [np.asarray(tensors[index]) for index in fixed.output_ids]
