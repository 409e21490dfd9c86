"""Small versions of the sweep's models. scripts/sweeps/zoo.py runs them at full size."""

import pytest
import torch

import wgtorch
from scripts.sweeps.zoo_models import MODELS
from tests.marks import sweep
from wgtorch.exporter.fx.pytrees import flatten_result


@pytest.mark.parametrize("name", sweep(MODELS, "unet", "vit_tiny", "smollm2"))
def test_small_version_matches_eager_on_unseen_inputs(matches, name):
    try:
        subject = MODELS[name].build(small=True)
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")
    program = wgtorch.export(subject.module, kwargs=subject.inputs)
    matches(program, subject.module, **subject.unseen, tolerance=1e-4)

    # The comparison would prove little if random weights had left the result deaf to the input.
    with torch.no_grad():
        results = (subject.module(**inputs) for inputs in (subject.inputs, subject.unseen))
        first, second = (next(iter(flatten_result(r)[0].values())) for r in results)
    assert (first - second).norm() > 0.01 * first.norm()
