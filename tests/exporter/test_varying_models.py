"""Whole models, each as one program over its range of sizes."""

import numpy as np
import pytest

import wgtorch
from tests.exporter.varying_models import MODELS, build
from tests.marks import sweep
from tests.operators.variable import poison


def errors(subject, device, points):
    """The relative L2 error at each point, from one Runner."""
    with wgtorch.Runner(subject.export(), device) as runner:
        for sizes in points:
            inputs = subject.inputs(**sizes)
            expected = subject.expected(inputs).astype(np.float64)
            poison(runner)
            (got,) = runner.run(*(tensor.numpy() for tensor in inputs))
            assert got.shape == expected.shape, sizes
            yield sizes, np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", sweep(MODELS, "resnet18"))
def test_tiny_models_match_eager_at_every_size(name, device):
    subject = build(name, "tiny")
    for sizes, error in errors(subject, device, subject.points(joint=True)):
        assert error < 1e-5, sizes


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pretrained", "seeded"])
@pytest.mark.parametrize("name", MODELS)
def test_full_models_match_eager_at_every_size(name, form, device):
    """A software adapter would take minutes with all sizes at their largest."""
    subject = build(name, form)
    found = list(errors(subject, device, subject.points(joint=not device.software)))
    print(*found, sep="\n")
    assert all(error < 1e-5 for _, error in found)
