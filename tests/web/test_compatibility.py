"""Bundles that earlier releases wrote."""

import shutil

import numpy as np
import pytest

import wgtorch
from tests.compatibility.test_version_1 import STORED, TENSORS
from tests.tasks.programs import reciter
from tests.web.firefox import in_every_browser
from tests.web.test_player import script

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


def test_the_second_releases_generator_chats_and_is_no_pipeline(page, site):
    """It recites the alphabet. Only the files for a software adapter are kept."""
    shutil.copytree(STORED.with_name("version-2") / "generator-bundle", site.root / "second")
    body = """
        const { loadGenerator } = await import(`${url}generate.js`);
        const { pipeline } = await import(`${url}pipeline.js`);
        const generator = await loadGenerator("/second/", { software: true });
        const pieces = await Array.fromAsync(generator.chat([{ role: "user", content: "cab" }]));
        return [pieces.join(""), generator.outcome.stop, await failure(pipeline("/second/"))];
    """
    text, stop, refusal = script(page, site.publish("new-chat", reciter(), demo=False), body)
    assert (text, stop) == ("abc" * 4, "context")
    assert refusal.startswith("format: This bundle is from before pipelines")
