"""State in the player."""

import numpy as np
import pytest

import wgtorch
from tests.web import programs
from tests.web.firefox import in_every_browser
from tests.web.test_player import script

pytestmark = in_every_browser

STEP = """
    const step = async (model, id) => (await model.run([[id]])).flatMap((each) => [...each]);
"""


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_state_lasts_until_a_reset_and_outlives_refused_runs(page, site, dtype):
    body = """
        const [model, other] = [await load(url, { software: false }), await load(url)];
        const seen = [await step(model, 1), await failure(step(model, 3))];
        seen.push(await failure(step(model, 0.5)), await step(model, 2), await step(other, 0));
        const earlier = step(model, 1);
        model.reset();
        seen.push(...(await Promise.all([earlier, step(model, 1)])));
        model.destroy();
        return [...seen, await failure((async () => model.reset())())];
    """
    url = site.publish(f"counter-{dtype}", programs.counter(dtype))
    first, fault, wrong, second, others, third, fresh, late = script(page, url, STEP + body)
    assert [first, second, third] == [[11, 12, 13, 1], [31, 32, 33, 2], [41, 42, 43, 3]]
    assert "out of range" in fault
    assert "needs integers" in wrong
    assert "destroyed" in late
    assert (others, fresh) == ([1, 2, 3, 1], first)


def test_verification_starts_from_its_own_state_and_leaves_the_models(page, site):
    program = programs.counter("float16")
    references = wgtorch.record_references(program, [np.array([2])])
    body = """
        const { verify } = await import(`${url}verify.js`);
        const model = await load(url, { software: false });
        await step(model, 1);
        const verifying = verify(model);
        const refused = await failure((async () => model.reset())());
        const { ok, checks } = await verifying;
        return [ok, checks.length, refused, await step(model, 1)];
    """
    url = site.publish("counter-verified", program, references=[references])
    ok, checks, refused, after = script(page, url, STEP + body)
    assert ok
    assert checks >= 2
    assert "being verified" in refused
    assert after == [21, 22, 23, 2]
