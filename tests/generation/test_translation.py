"""The tokenizers of translators. tests/web/test_requests.py runs their models."""

import pytest
import transformers

from tests.generation.translators import TEXTS, m2m100, marian
from wgtorch.exporter.generation.texts import require_same_text, tokenizing
from wgtorch.exporter.generation.translation import languages_of
from wgtorch.tasks.generation.codec import Codec

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")


@pytest.mark.parametrize("make", [marian, m2m100])
def test_the_ids_and_text_are_the_tokenizers_own(make, tmp_path):
    tokenizer = make(tmp_path)
    require_same_text(facts := tokenizing(tokenizer), tokenizer)
    codec = Codec(facts, 999)
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert codec.encode(text) == ids
        decoded = tokenizer.decode(ids, skip_special_tokens=True)
        assert "".join(codec.decode(ids)).strip() == decoded


def test_nllbs_languages_are_its_codes():
    tokenizer = transformers.NllbTokenizer()
    assert languages_of(tokenizer)["fra_Latn"] == tokenizer.convert_tokens_to_ids("fra_Latn")
