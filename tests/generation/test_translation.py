"""Marian's and M2M100's tokenizers, and a language for each request."""

import pytest
import torch
import transformers

import wgtorch
from tests.generation.models import greedy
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


@pytest.mark.slow
def test_each_request_has_its_own_languages(tmp_path, device):
    tokenizer, sides = m2m100(tmp_path), {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    torch.manual_seed(0)
    config = transformers.M2M100Config(
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()},
        vocab_size=max(tokenizer.lang_code_to_id.values()) + 1,
        d_model=16,
        max_position_embeddings=64,
        init_std=0.7,
    )
    model = transformers.M2M100ForConditionalGeneration(config).eval()
    program = wgtorch.export_generator(model, context=16, tokenizer=tokenizer)
    with wgtorch.Generator(program, device) as generator:
        for source, target in [("en", "fr"), ("de", "ja")]:
            tokenizer.src_lang, forced = source, tokenizer.get_lang_id(target)
            ids = tokenizer.encode("the cat")
            expected = greedy(model, ids, forced_bos_token_id=forced, max_new_tokens=6)
            languages = {"language": target, "source_language": source}
            reply = generator.complete("the cat", max_new_tokens=6, **languages)
            assert reply.tokens == expected
            assert reply.text.strip() == tokenizer.decode(expected, skip_special_tokens=True)
        with pytest.raises(wgtorch.WgtorchError, match="language must be one of af, am"):
            generator.complete("the cat", language="french")
