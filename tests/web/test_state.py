"""State in the player."""

import pytest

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
