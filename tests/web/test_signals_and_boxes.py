"""The player on transforms, factors and the choice of boxes."""

import pytest
import torch

import wgtorch
from tests.exporter.test_detection import two_stages
from tests.web.models import TOLERANCES, relative_error
from tests.web.test_models import RUN


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_player_runs_and_verifies_them(site, chromium_page, precision):
    stages, inputs = two_stages()

    def everything(x, boxes, scores):
        spectrum = torch.stft(x.flatten(), 64, window=torch.hann_window(64), return_complex=True)
        inverse = (x[0, :, :3, :3] + 20 * torch.eye(3)).inverse()
        return *stages(x, boxes, scores), spectrum, inverse

    program = wgtorch.export(everything, inputs, precision=precision)
    references = wgtorch.record_references(program, inputs)
    url = site.publish(f"signals-{precision}", [program], references=[references])
    options = {"inputs": [x.ravel().tolist() for x in inputs], "features": [], "software": False}
    result = chromium_page.evaluate(RUN, {"url": url, **options})
    assert (result["report"]["ok"], result["report"]["firstFailure"]) == (True, None)
    for got, index in zip(result["outputs"], program.output_ids, strict=True):
        assert relative_error(got, references.values[index]) <= TOLERANCES[precision]
