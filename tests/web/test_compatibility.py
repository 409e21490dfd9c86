"""Bundles that the first release wrote."""

import shutil

import numpy as np
import pytest

import wgtorch
from tests.compatibility.test_version_1 import STORED, TENSORS
from tests.web.firefox import in_every_browser

SCRIPT = """async ([player, folder, x]) => {
    const { load } = await import(`${player}wgtorch.js`);
    const { verify } = await import(`${player}verify.js`);
    const model = await load(folder);
    const [y] = await model.run([x]);
    return [[...y], (await verify(model)).ok];
}"""


@in_every_browser
@pytest.mark.parametrize("case", ["with a new player", "replaced in place"])
def test_an_old_bundle_runs_and_verifies(page, site, case):
    name = case.replace(" ", "-")
    shutil.copytree(STORED / "bundle", site.root / name)
    program = wgtorch.load(STORED / "fp32")
    references = [wgtorch.record_references(program, (TENSORS["input"],))]
    player = site.publish(name if "place" in case else "new", program, references=references)
    y, ok = page.evaluate(SCRIPT, [player, f"{site.url}{name}/", TENSORS["input"].ravel().tolist()])
    np.testing.assert_allclose(y, TENSORS["expected"].ravel(), atol=1e-5)
    assert ok
