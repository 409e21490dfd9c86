"""Lengths that vary, and random graphs: on WebNN each is right, or it is refused."""

import numpy as np
import pytest

from tests.operators.graphs import RandomGraph
from tests.operators.harness import all_cases
from tests.operators.test_random_graphs import compare
from tests.operators.test_varying_cases import most_varied, resized
from tests.operators.variable import points, results_in_torch
from tests.web import webnn
from tests.web.test_webnn import code, webnn_tab  # noqa: F401
from wgtorch.errors import WgtorchError
from wgtorch.runtime.compiler.webnn.lowering import LOWERINGS

pytestmark = pytest.mark.slow


def test_cases_at_other_sizes(webnn_tab, code):  # noqa: F811
    compared, wrong = set(), []
    for case in all_cases():
        if case.name not in LOWERINGS or "float32" not in case.precisions:
            continue
        if "searchsorted" in case.name:
            continue  # At other sizes its sequence is not sorted.
        fixed, examples, _ = case.build()
        if (program := most_varied(fixed)) is None:
            continue
        for point in points(program, np.random.default_rng(0), 1)[1:]:
            at = program.specialise(**point)
            inputs = list(map(resized, examples, at.input_shapes.values()))
            try:
                expected = results_in_torch(at, inputs)
            except (RuntimeError, IndexError):
                continue  # The case's indices do not fit this size.
            try:
                found = webnn.replay(webnn_tab, code, program, inputs)
            except WgtorchError:
                continue
            compared.add(case.name)
            for got, wanted in zip(found, expected, strict=True):
                with np.errstate(over="ignore"):
                    wanted = wanted.astype(got.dtype)
                scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1)
                limit = (2e-3 if case.dtype == "float16" else 1e-5) * scale
                if got.shape != wanted.shape or not np.allclose(got, wanted, 0, limit, True):
                    wrong.append(f"{case} {point}: {got.ravel()[:4]} for {wanted.ravel()[:4]}")
    assert not wrong, "\n".join(wrong)
    assert len(compared) >= 182, "fewer operators take lengths that vary"


def test_random_graphs(webnn_tab, code):  # noqa: F811
    compared = 0
    for seed in range(150):
        graph = RandomGraph(seed, "float16" if seed % 4 == 3 else "float32")
        try:
            found = webnn.replay(webnn_tab, code, graph.program, graph.inputs)
        except WgtorchError:
            continue
        compare(graph, found, graph.expected, f"seed {seed}")
        compared += 1
    assert compared > 75
