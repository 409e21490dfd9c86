"""The player cuts a long run into submissions."""

import numpy as np
import pytest

from tests.web.test_player import script
from wgtorch import Builder


@pytest.mark.slow
def test_a_long_run_takes_several_submissions(page, site):
    builder, side = Builder(), 320
    x = builder.input("x", (side, side))
    weight = builder.constant(2 * np.eye(side, dtype=np.float32))
    for _ in range(9):
        x = builder.call("aten.mm.default", x, weight)
    body = f"""
        const model = await load(url, {{ software: true }});
        const {{ queue }} = model.device, submit = queue.submit.bind(queue);
        let submits = 0;
        queue.submit = (commands) => (submits++, submit(commands));
        const [y] = await model.run([new Float32Array({side * side}).fill(1)]);
        return [submits, ...new Set(y)];
    """
    submits, *values = script(page, site.publish("long", builder.build(x), demo=False), body)
    assert submits > 1
    assert values == [2**9]
