"""Whatever the passes and the compiler make of a graph, it gives what its calls give in torch."""

import copy
import dataclasses

import numpy as np
import pytest

from tests.operators.graphs import RandomGraph
from wgtorch.program.passes import optimise
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.gpu.runner import Runner

TOLERANCE = {"float32": 1e-4, "float16": 2e-2}
"""Of the largest value in a result. Errors add up over a dozen calls."""


def check(seed, device):
    precision = "float16" if seed % 4 == 3 else "float32"
    graph = RandomGraph(seed, precision)
    program = optimise(graph.program)
    # Real GPUs get other kernels and copies than software does, and each must be tried on both.
    device = copy.copy(device)
    device.target = dataclasses.replace(device.target, software=graph.chance(0.4))
    dispatches = [d for d in compile_program(program, device.target).dispatches if d.candidates]
    choices = {d.key: graph.choose(d.candidates) for d in dispatches if graph.chance(0.3)}
    with Runner(program, device, choices=choices, fuse=graph.chance(0.9)) as runner:
        # The first run leaves its own numbers in every buffer.
        runner.run(*(np.flip(array) for array in graph.inputs))
        results = runner.run(*graph.inputs)
    for actual, expected in zip(results, graph.expected, strict=True):
        limit = TOLERANCE[precision] * max(np.abs(expected).max(), 1)
        np.testing.assert_allclose(actual, expected, 0, limit, err_msg=f"{graph}\n{choices}")


@pytest.mark.parametrize("seed", range(100))
def test_random_graph(seed, device):
    check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 2000))
def test_long_campaign(seed, device):
    check(seed, device)
