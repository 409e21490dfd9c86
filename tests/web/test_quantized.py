"""The player on quantised weights."""

import pytest

import wgtorch
from tests.precision.quantizable import sentence, tied
from tests.web.models import TOLERANCES, relative_error
from tests.web.test_models import RUN


@pytest.mark.parametrize(
    ("page", "precision", "scheme", "features"),
    [
        ("chromium", "fp16", "int4", ["subgroups"]),
        pytest.param("chromium", "fp32", "int8", [], marks=pytest.mark.slow),
        pytest.param("firefox", "fp16", "int4", ["shader-f16"], marks=pytest.mark.slow),
    ],
    indirect=["page"],
    ids=str,
)
def test_the_player_runs_and_verifies_packed_weights(page, site, precision, scheme, features):
    _, program = tied(precision, scheme)
    ids = sentence(5)
    references = wgtorch.record_references(program, ids)
    url = site.publish(
        "-".join(["quantized", scheme, *features]), [program], references=[references]
    )
    options = {"inputs": [ids.ravel().tolist()], "features": features, "software": False}
    result = page.evaluate(RUN, {"url": url, **options})
    assert result["precision"] == precision
    assert (result["report"]["ok"], result["report"]["firstFailure"]) == (True, None)
    expected = references.values[program.output_ids[0]]
    assert relative_error(result["outputs"][0], expected) <= TOLERANCES[precision]
