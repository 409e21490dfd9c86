"""SmolVLM-256M-Instruct on a photograph, against transformers' own generate()."""

import pytest
import skimage.data
import torch
import transformers
from PIL import Image

import wgtorch
from wgtorch.tasks.generation.rehearsal import asking

pytestmark = pytest.mark.slow
NAME, NEW = "HuggingFaceTB/SmolVLM-256M-Instruct", 24
CHAT = [asking([Image.fromarray(skimage.data.chelsea())], "Describe this picture in one sentence.")]


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)


def one_tile(side):
    """A software adapter takes minutes for each of the usual 13."""
    processor = transformers.AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
    processor.image_processor.max_image_size = {"longest_edge": side}
    processor.image_seq_len = (side // 64) ** 2
    return processor


def reply_of(model, processor, device, **options):
    whole = wgtorch.export_generator(model, processor=processor, context=128, **options)
    with wgtorch.Generator(whole, device) as generator:
        return "".join(generator.chat(CHAT, max_new_tokens=NEW))


def test_it_describes_the_photograph_in_int4(model, device):
    reply = reply_of(model, one_tile(512), device, precision="fp16", quantize="int4", check=False)
    assert "cat" in reply.lower().replace(".", " ").split(), reply


def test_it_gives_its_librarys_answer(model, device):
    processor = one_tile(256)  # Too small for it to see the cat, but a fifth of the work.
    given = processor.apply_chat_template(
        CHAT, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**given, max_new_tokens=NEW, do_sample=False)
    expected = processor.decode(ids[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
    assert reply_of(model, processor, device, precision="fp16") == expected
