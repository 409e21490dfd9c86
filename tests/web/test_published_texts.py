"""Published models of text, from the command line and in the page, against their own library."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

import wgtorch
from tests.cli.conftest import command  # noqa: F401

pytestmark = pytest.mark.slow

TEXTS = [
    "A gorgeous, witty film.",
    " Zoë left ΟΔΟΣ 👨\u200d👩\u200d👧 for हिंदी, 東京 and ½ of <mask> ",
]
LONG = "The river ran past the old mill, and on to the sea. " * 60
QUERY = "How many people live in Berlin?"
PASSAGES = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.",
    "Berlin is well known for its museums.",
]
ASK = """async ([url, given]) => {
    const answer = await (await import(`${url}pipeline.js`)).pipeline();
    const found = (await answer(given)).map((each) => [...each]);
    answer.destroy();
    return found;
}"""


@pytest.fixture
def both(command, page, site):  # noqa: F811
    """The command's report for some texts, and the page's answers, which cost far more."""

    def ask(name, texts, given):
        exported = command("export", f"hf:{name}", "-o", "p")
        assert exported.status == 0, exported.err
        report = command("run", "p", "--json", "--text", *texts).json
        url = site.publish(name, wgtorch.load("p"), demo=False)
        return report, page.evaluate(ASK, [url, given])

    return ask


def test_the_cross_encoder(both):
    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [(QUERY, each) for each in PASSAGES]
    expected = CrossEncoder(name, device="cpu").predict(pairs)
    assert expected[0] == pytest.approx(8.61, abs=0.005)
    report, in_page = both(name, [QUERY, *PASSAGES], [list(pair) for pair in pairs])
    for found in ([each["labels"] for each in report["answers"]], in_page):
        np.testing.assert_allclose([best["score"] for (best,) in found], expected, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_embedders(both, name):
    texts = [*TEXTS, LONG] if "multilingual" in name else TEXTS  # It cuts at only 128 tokens.
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    report, (in_page,) = both(name, texts, TEXTS[1:])
    assert report["truncated"] == len(texts) - len(TEXTS)
    np.testing.assert_allclose([a["embedding"] for a in report["answers"]], expected, atol=2e-5)
    np.testing.assert_allclose(in_page, expected[1], atol=2e-5)
