"""Whatever the passes and the compiler make of a graph, it gives what its calls give in torch."""

import copy
import dataclasses

import numpy as np
import pytest

from tests.operators.graphs import RandomGraph, VariableGraph
from tests.operators.variable import points, poison, results_in_torch
from wgtorch.program.passes import optimise
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.gpu.runner import Runner

TOLERANCE = {"float32": 1e-4, "float16": 2e-2}
"""Of the largest value in a result. Errors add up over a dozen calls."""


def runner_for(graph, device):
    program = optimise(graph.program)
    # Real GPUs get other kernels and copies than software does, and each must be tried on both.
    device = copy.copy(device)
    device.target = dataclasses.replace(device.target, software=graph.chance(0.4))
    tiers = compile_program(program, device.target).tiers
    dispatches = [d for tier in tiers for d in tier.dispatches if d.candidates]
    choices = {d.key: graph.choose(d.candidates) for d in dispatches if graph.chance(0.3)}
    graph.log.append(str(choices))
    return Runner(program, device, choices=choices, fuse=graph.chance(0.9))


def compare(graph, results, wanted, label=""):
    for actual, expected in zip(results, wanted, strict=True):
        limit = TOLERANCE[graph.precision] * max(np.abs(expected).max(), 1)
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, 0, limit, err_msg=f"{graph}\n{label}")


def check(seed, device):
    graph = RandomGraph(seed, "float16" if seed % 4 == 3 else "float32")
    with runner_for(graph, device) as runner:
        # The first run leaves its own numbers in every buffer.
        runner.run(*(np.flip(array) for array in graph.inputs))
        compare(graph, runner.run(*graph.inputs), graph.expected)


def check_variable(seed, device):
    graph = VariableGraph(seed, "float16" if seed % 4 == 3 else "float32")
    with runner_for(graph, device) as runner:
        for point in points(graph.program, graph.random):
            fixed = graph.program.specialise(**point)
            inputs = graph.draw(fixed)
            poison(runner)
            compare(graph, runner.run(*inputs), results_in_torch(fixed, inputs), point)


@pytest.mark.parametrize("seed", range(30))
def test_random_graph(seed, device):
    check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 2000))
def test_long_campaign(seed, device):
    check(seed, device)


@pytest.mark.parametrize("seed", range(10))
def test_random_graph_of_varying_sizes(seed, device):
    check_variable(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 600))
def test_long_campaign_of_varying_sizes(seed, device):
    check_variable(seed, device)
