"""Metal's compiler may take every float to be finite. Masks, infinities and NaN must survive it."""

import dataclasses
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import wgtorch
from tests.operators.harness import all_cases, assert_close, kernel_choices
from tests.operators.traps import ARITHMETIC
from tests.operators.variable import size
from tests.web.metal import FastMaths
from wgtorch.ops.core.target import Target
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.inputs import sizes_of_inputs

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="links a Unix shared library")

INF, LOWEST = float("inf"), torch.finfo(torch.float32).min


def masks(q, k, v, allowed):
    """Each way in which models hide keys. The third query has none left."""
    scores = q @ k.mT
    hidden = scores.masked_fill(~allowed, -INF)
    added = torch.where(allowed, 0, -INF)
    return (
        F.scaled_dot_product_attention(q, k, v, allowed),
        F.scaled_dot_product_attention(q, k, v, added),
        F.scaled_dot_product_attention(q, k, v, is_causal=True),
        (q @ v.mT + added).softmax(-1) @ k,
        (hidden.softmax(-1), hidden.log_softmax(-1), hidden.logsumexp(-1)),
        (hidden.amax(-1), hidden.isneginf(), F.max_pool2d(hidden, 2, padding=1)),
        (scores + torch.where(allowed, 0, LOWEST)).softmax(-1),
    )


def masked(length=6):
    allowed = torch.ones(length, length, dtype=torch.bool).triu()
    allowed[2] = False
    return masks, (*torch.randn(3, 1, 2, length, 8), allowed)


@dataclasses.dataclass
class Job:
    name: str
    program: object
    inputs: list
    expected: list
    floor: float = 1.0

    @staticmethod
    def of_case(case):
        program, inputs, arguments = case.build()
        return Job(repr(case), program, inputs, case.expected(arguments), case.floor)

    @staticmethod
    def of_module(name, make, program=None):
        torch.manual_seed(0)
        module, inputs = make()
        with torch.no_grad():
            expected = [y.numpy() for y in torch.utils._pytree.tree_leaves(module(*inputs))]
        program = program or wgtorch.export(module, inputs)
        return Job(name, program, [x.numpy() for x in inputs], expected)


def failures(jobs, folder, *, every_kernel=False, edit=lambda shader: shader):
    runs = []
    for job in jobs:
        for choices in kernel_choices(job.program, Target()) if every_kernel else [{}]:
            plan = compile_program(job.program, Target(choices=choices))
            plan = plan.at(sizes_of_inputs(job.program, job.inputs))
            runs.append((job, dataclasses.replace(plan, shaders=tuple(map(edit, plan.shaders)))))
    compiled = FastMaths([shader for _, plan in runs for shader in plan.shaders], folder)
    found = []
    for job, plan in runs:
        outputs = zip(compiled.run(plan, job.program, job.inputs), job.expected, strict=True)
        for n, (actual, expected) in enumerate(outputs):
            precision = "float16" if actual.dtype == np.float16 else "float32"
            try:
                assert_close(actual, expected, precision, job.floor)
            except AssertionError as error:
                found.append(f"{job.name}, output {n}: {error}")
    return found


def is_special(argument):
    if isinstance(argument, list):
        return any(map(is_special, argument))
    return isinstance(argument, float | np.ndarray) and not np.isfinite(argument).all()


def single_precision_cases():
    return [case for case in all_cases() if "float32" in case.precisions]


@pytest.fixture(scope="module")
def masking():
    return Job.of_module("masks", masked)


def test_masks_survive(masking, tmp_path):
    assert failures([masking], tmp_path) == []


def test_attention_reads_its_length_from_a_uniform(tmp_path):
    b, length = wgtorch.Builder(), size("length", 3, 11)
    operands = [b.input(name, (1, 2, length, 8)) for name in "qkv"]
    allowed = b.input("allowed", (length, length), "bool")
    program = b.build([b.call("aten.scaled_dot_product_attention.default", *operands, allowed)])

    def job(n):
        return Job.of_module(n, lambda: (F.scaled_dot_product_attention, masked(n)[1]), program)

    assert failures(map(job, (11, 3, 7)), tmp_path) == []


@pytest.mark.slow
def test_masks_survive_at_any_length(tmp_path):
    length = torch.export.Dim("length", min=3, max=11)
    program = wgtorch.export(*masked(), dynamic_shapes=(*[{2: length}] * 3, [length] * 2))
    jobs = [Job.of_module(f"length {n}", partial(masked, n), program) for n in (11, 3, 7)]
    assert failures(jobs, tmp_path) == []


def test_an_infinity_that_the_compiler_can_see_loses_the_mask(masking, tmp_path):
    found = failures([masking], tmp_path, edit=lambda shader: shader.replace("id.z", "0u"))
    assert found[0].startswith("masks, output 0: ")


def test_operators_on_infinity_and_nan(tmp_path):
    cases = [case for case in single_precision_cases() if is_special(case.build()[2])]
    assert len(cases) > 100
    assert failures(map(Job.of_case, cases), tmp_path) == []


@pytest.mark.slow
def test_every_kernel_of_every_operator(masking, tmp_path):
    jobs = [masking, *map(Job.of_case, single_precision_cases())]
    assert failures(jobs, tmp_path, every_kernel=True) == []


@pytest.mark.slow
def test_arithmetic_traps(tmp_path):
    assert failures([Job.of_module(*trap) for trap in ARITHMETIC.items()], tmp_path) == []
