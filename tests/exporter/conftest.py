import numpy as np
import pytest
import torch

import wgtorch
from wgtorch.exporter.fx.pytrees import flatten_result, name_inputs


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def matches(device):
    """Assert that a program gives a module's result. Returns the program."""

    def check(program, module, *args, tolerance=1e-5, **kwargs):
        inputs = name_inputs(lambda *_, **__: None, args, kwargs).values()
        arrays = [(t.float() if t.is_floating_point() else t).cpu().numpy().copy() for t in inputs]
        with torch.no_grad():
            expected = list(flatten_result(module(*args, **kwargs))[0].values())
        with wgtorch.Runner(program, device) as runner:
            outputs = runner.run(*arrays)
        for got, wanted in zip(outputs, expected, strict=True):
            wanted = wanted.detach().cpu()
            assert got.shape == wanted.shape
            if wanted.is_floating_point():
                wanted = wanted.double().numpy()
                assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)
            else:
                np.testing.assert_array_equal(got, wanted.numpy(), strict=True)
        return program

    return check


@pytest.fixture
def exports(matches):
    """Export a module on some inputs, and assert that the program gives its result."""

    def check(module, *args, tolerance=1e-5, **kwargs):
        program = wgtorch.export(module, args, kwargs=kwargs)
        return matches(program, module, *args, tolerance=tolerance, **kwargs)

    return check
