"""Whatever is done to a program file, it loads and runs, or raises a WgtorchError."""

import copy
import json
import math
import random
from collections import Counter

import numpy as np
import pytest

import wgtorch
from tests.program.samples import network
from wgtorch import Builder, WgtorchError
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.program.model import Tensor
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.inputs import input_ports

NUMBERS = [0, 1, 2, 3, -1, -2, 7, 2**31, -(2**31) - 1, 2**63, 10**400, 0.5, 1e-320, 1e39, -1e308]
JUNK = [*NUMBERS, True, False, None, "", "nan", "float16", "int64", "bool", "\ud800", "}", [], {}]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutate(document, rng):
    spots = list(places(document))
    parent, key = rng.choice(spots)
    match rng.randrange(6):
        case 0:
            del parent[key]
        case 1:
            donor, other = rng.choice(spots)
            parent[key] = copy.deepcopy(donor[other])
        case 2 if isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        case 3 if type(parent[key]) is int:
            parent[key] += rng.choice([-1, 1])
        case 4 if key == "name":
            parent[key] = rng.choice(sorted(OPERATORS))
        case _:
            parent[key] = copy.deepcopy(rng.choice(JUNK))


def outcome(path, device):
    try:
        program = wgtorch.load(path)
        if any(isinstance(entry, Tensor) and entry.size > 10**6 for entry in program.values):
            compile_program(program)
            return "compiled"
        with wgtorch.Runner(program, device) as runner:
            outputs = runner.run(
                *(np.ones(port.shape, port.dtype) for port in input_ports(program))
            )
    except WgtorchError as error:
        assert "wgsl" not in str(error).lower(), "a bad program got as far as the shader compiler"  # noqa: PT017
        return "refused"
    assert [y.shape for y in outputs] == [program.tensor(i).shape for i in program.output_ids]
    return "ran"


@pytest.mark.parametrize("count", [600, pytest.param(20_000, marks=pytest.mark.slow)])
def test_damaged_files(tmp_path, device, count):
    path = network().save(tmp_path)
    original, outcomes = path.read_bytes(), Counter()
    for seed in range(count):
        rng = random.Random(seed)
        if seed % 5:
            document = json.loads(original)
            for _ in range(rng.choice([1, 1, 2, 3])):
                mutate(document, rng)
            path.write_text(json.dumps(document))
        else:
            start = rng.randrange(len(original))
            path.write_bytes(original[:start] + rng.randbytes(1) + original[start + 1 :])
        outcomes[outcome(path, device)] += 1
    assert min(outcomes["ran"], outcomes["refused"]) > count / 50, outcomes


def argument(builder, kind, shape, rng):
    """Something of the right kind, so that it reaches the operator's own checks."""
    if kind.endswith("?"):
        return None if rng.random() < 0.4 else argument(builder, kind[:-1], shape, rng)
    if kind.endswith("[]"):
        return [
            argument(builder, kind[:-2], shape, rng) for _ in range(rng.choice([0, 1, 2, 2, 4]))
        ]
    if kind == "Tensor" or (kind == "Operand" and rng.random() < 0.5):
        shape = rng.choice([shape, shape, shape, shape[1:2], shape[-1:], shape[::-1], ()])
        dtype = rng.choice(["float32"] * 4 + ["float16", "int64", "bool"])
        if rng.random() < 0.3:
            return builder.constant(np.ones(shape, dtype))
        return builder.input(f"x{rng.random()}", shape, dtype)
    integers = [0, 1, 1, 1, 2, 2, 3, -1, -1, -2] * 2 + [99, 2**31, -(2**31) - 1, 2**63 - 1]
    floats = [0.0, 0.5, 2.0, -1.5, 1e-320, 1e39, math.inf, -math.inf, math.nan]
    choices = {
        "int": integers,
        "float": floats,
        "bool": [False, True],
        "str": ["none", "tanh", "floor", "trunc", "sum", "}{{ 1 }}"],
        "Ignored": [None],
    }
    return rng.choice(choices.get(kind, integers + floats))


@pytest.mark.parametrize("tries", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_every_operator_with_wild_arguments(tmp_path, device, tries):
    outcomes = Counter()
    for name, operator in sorted(OPERATORS.items()):
        for attempt in range(tries if name.startswith(("aten.", "et_vk.")) else 0):
            rng, builder = random.Random(f"{name} {attempt}"), Builder()
            shape = tuple(rng.choice([0, 1, 2, 2, 2, 3, 3, 4]) for _ in range(rng.randrange(6)))
            arguments = [argument(builder, p.kind, shape, rng) for p in operator.parameters]
            try:
                path = builder.build(builder.call(name, *arguments)).save(tmp_path)
            except WgtorchError:
                continue
            try:
                outcomes[outcome(path, device)] += 1
            except Exception as error:
                error.add_note(f"{name}{arguments}")
                raise
    assert outcomes["ran"] > tries * len(OPERATORS) / 10, outcomes
