"""What operators do with arguments that have no right answer: refuse them, or fault at run time."""

import copy
import dataclasses
import random

import numpy as np
import pytest

from tests.operators.harness import Case, Tensor, all_cases, floats, given, integers, weights
from wgtorch.errors import WgtorchError
from wgtorch.ops.core.registry import TensorType, find
from wgtorch.ops.core.value import DTYPES
from wgtorch.runtime.gpu.runner import Runner

LARGEST, SMALLEST = 2**31 - 1, -(2**31)


@pytest.mark.parametrize(
    ("name", "fits", "overflows"),
    [
        ("add.Tensor", (LARGEST - 1, 1), (LARGEST, 1)),
        ("sub.Tensor", (-1, LARGEST), (0, SMALLEST)),
        ("mul.Tensor", (-65_536, 32_768), (65_536, 32_768)),
        ("mul.Tensor", (-46_340, -46_340), (65_536, 65_537)),
        ("neg", (LARGEST,), (SMALLEST,)),
        ("abs", (-LARGEST,), (SMALLEST,)),
        ("pow.Tensor_Tensor", (-2, 31), (2, 31)),
        ("pow.Tensor_Tensor", (3, 19), (3, 21)),
        ("bitwise_left_shift.Tensor", (-1, 31), (1, 32)),
        ("floor_divide", (SMALLEST, 1), (SMALLEST, -1)),
        ("floor_divide", (SMALLEST, 3), (1, 0)),
        ("remainder.Tensor", (SMALLEST, 7), (1, 0)),
    ],
)
def test_int64_is_exact_or_faults(name, fits, overflows, device):
    Case(name, *(given([n]) for n in fits)).check(device)
    assert_faults(Case(name, *(given([n]) for n in overflows)), device, "32 bits")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("_to_copy", given([3e9]), dtype="int64"), "too large"),
        (Case("_to_copy", given([np.nan]), dtype="int64"), "NaN"),
        (Case("cumsum", given([LARGEST, 1]), 0), "32 bits"),
        (Case("cumprod", given([70_000, 70_000]), 0), "32 bits"),
        (Case("scatter_add", given([LARGEST]), 0, given([0]), given([1])), "32 bits"),
        (Case("embedding", weights(5, 4), given([0, 5])), "out of range .* 5"),
        (Case("embedding", weights(5, 4), given([-1])), "out of range"),
        (Case("gather", floats(5), 0, given([-1])), "out of range"),
        (Case("index.Tensor", floats(5), [given([-6])]), "out of range"),
        # Each index is checked alone: together these would name an element of the next row.
        (Case("index.Tensor", floats(5, 3), [given([0]), given([3])]), "out of range .* 3"),
        (Case("index_put", floats(5), [given([5])], floats()), "out of range"),
        (Case("scatter.value", floats(5), 0, given([5]), 1.0), "out of range"),
        (Case("masked_scatter", floats(3), given([True] * 3), floats(2)), "out of range"),
    ],
    ids=str,
)
def test_bad_data_faults(case, message, device):
    assert_faults(case, device, message)


def assert_faults(case, device, message):
    program, inputs, _ = case.build()
    with Runner(program, device) as runner, pytest.raises(WgtorchError, match=message):
        runner.run(*inputs)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("add.Tensor", integers(3), 2**40), "does not fit"),
        (Case("add.Tensor", integers(3, dtype="int8"), integers(3, dtype="uint8")), "int16"),
        (Case("bitwise_and.Tensor", floats(3), floats(3)), "does not take float32"),
        (Case("gelu", floats(3), "a; }"), "'none' or 'tanh'"),
        (Case("index.Tensor", floats(3), [given([True, False, True])]), "torch.where"),
        (Case("argmax", floats(3, 0), 1), "empty"),
        (Case("avg_pool1d", floats(1, 70_000), [70_000]), "at most"),
    ],
    ids=str,
)
def test_refusal_names_its_cause(case, message):
    with pytest.raises(WgtorchError, match=message):
        case.build()


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(
    "case",
    [
        Case("embedding", weights(101, 50), integers(2, 9, low=0, high=101)),
        Case("index_select", weights(50, 101), 1, integers(9, low=0, high=101)),
    ],
    ids=str,
)
def test_table_larger_than_a_binding_is_split(case, precision, device):
    small = copy.copy(device)
    small.target = dataclasses.replace(device.target, binding_bytes=4096)
    with Runner(case.build(precision)[0], small) as runner:
        assert runner.dispatch_count > 2
    case.check(small, precision)


INTEGERS = [0, 1, -1, 2, -2, 3, 5, -7, 64, 2**31, -(2**31) - 1, 2**62]
NUMBERS = [0.0, -1.5, 0.5, 1e-30, 1e30, float("inf"), float("-inf"), float("nan")]


def mutated(argument, draw):
    """Something else of the same type."""
    if isinstance(argument, Tensor):
        shape = mutated(list(argument.shape), draw) if draw.random() < 0.8 else argument.shape
        dtype = draw.choice(DTYPES) if draw.random() < 0.3 else argument.dtype
        return integers(*(abs(n) % 67 for n in shape), low=0, high=2, dtype=dtype)
    if isinstance(argument, list):
        items = [mutated(item, draw) if draw.random() < 0.4 else item for item in argument]
        return draw.choice([items, items, items[1:], items + items[:1], []])
    if isinstance(argument, bool):
        return not argument
    if isinstance(argument, int | float):
        return draw.choice(INTEGERS + NUMBERS * isinstance(argument, float))
    return draw.choice([None, "nonsense"])


def mutants(case, count):
    draw = random.Random(repr(case))
    for _ in range(count):
        arguments = list(case.arguments)
        for position in draw.choices(range(len(arguments)), k=draw.choice([1, 1, 2])):
            arguments[position] = mutated(arguments[position], draw)
        yield Case(case.name, *arguments, dtype=case.dtype, results=case.results)


def types_of(argument):
    if isinstance(argument, list | tuple):
        return [types_of(item) for item in argument]
    return TensorType(argument.shape, argument.dtype) if isinstance(argument, Tensor) else argument


def test_nonsense_is_refused_only_with_our_error():
    escaped, refused = {}, 0
    for case in all_cases():
        for mutant in mutants(case, 20):
            try:
                find(case.name).infer(types_of(mutant.arguments), case.dtype)
            except WgtorchError:
                refused += 1
            except Exception as error:
                escaped[case.name] = f"{mutant}: {error!r}"
    assert list(escaped.values()) == []
    assert refused > 1000
