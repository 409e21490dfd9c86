"""A float16 overflow in the player. Only Firefox has shader-f16 on a software adapter."""

import numpy as np
import pytest

from tests.marks import slow
from tests.verification.models import build
from tests.web.test_player import script


@pytest.mark.parametrize("page", [slow("firefox")], indirect=True)
def test_an_overflow_names_its_layer(page, site):
    def chain(c, x):
        for _ in range(3):
            x = c("mm", x, 16 * np.eye(4, dtype="float16"), dtype="float16")
        return x

    body = """
        const model = await load(url, { software: false });
        const run = (x) => model.run([[x, 0, 0, 0]]);
        return [await failure(run(5000)), await failure(run(500)), (await run(1))[0][0]];
    """
    url = site.publish("overflow", build(chain, np.ones((1, 4), "float32")))
    first, second, good = script(page, url, body)
    assert "call 0 (aten.mm.default): float16 overflows" in first
    assert "call 1 (aten.mm.default): float16 overflows" in second
    assert good == 4096
