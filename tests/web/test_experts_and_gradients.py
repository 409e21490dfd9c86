"""The player on a mixture of experts, and on a step of training."""

import pytest
import torch
import torch.nn.functional as F

import wgtorch
from tests.exporter.support import Holder
from tests.web.models import TOLERANCES, relative_error
from tests.web.test_models import RUN


def _mixture(self, x):
    experts = (x @ self.router).argmax(1)
    return torch.bmm(self.weights[experts], x[..., None])[..., 0]


def _training_step(self, x):
    loss = F.max_pool2d(self.layer(x.view(1, 4, 24, 16)), 2).square().mean()
    (gradient,) = torch.autograd.grad(loss, self.layer.weight)
    with torch.no_grad():
        self.layer.weight -= 0.1 * gradient
    return gradient


@pytest.mark.slow
@pytest.mark.parametrize("page", ["chromium"], indirect=True)
@pytest.mark.parametrize(
    ("forward", "precision", "scheme"),
    [(_mixture, "fp32", None), (_mixture, "fp16", "int4"), (_training_step, "fp16", None)],
)
def test_the_player_runs_and_verifies(page, site, forward, precision, scheme):
    torch.manual_seed(0)
    parts = {"router": torch.randn(32, 3), "weights": torch.randn(3, 10, 32)}
    module, x = Holder(forward, layer=torch.nn.Conv2d(4, 3, 3), **parts), torch.randn(48, 32)
    program = wgtorch.export(module, x, precision=precision, quantize=scheme)
    references = wgtorch.record_references(program, x)
    url = site.publish(forward.__name__ + precision, [program], references=[references])
    options = {"inputs": [x.ravel().tolist()], "features": [], "software": False}
    result = page.evaluate(RUN, {"url": url, **options})
    assert (result["report"]["ok"], result["report"]["firstFailure"]) == (True, None)
    expected = references.values[program.output_ids[0]]
    assert relative_error(result["outputs"][0], expected) <= TOLERANCES[precision]
