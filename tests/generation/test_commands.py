import io
import json

import numpy as np
import pytest

import wgtorch
from tests.generation.models import byte_tokenizer, decoder, encoder_decoder, greedy
from wgtorch.cli import main
from wgtorch.cli.options.calibration import read_prompts
from wgtorch.exporter.generation.facts import facts_of
from wgtorch.exporter.sources.loading import load_model
from wgtorch.precision.conversion import Quantization


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("chat")
    decoder().save_pretrained(root / "model")
    byte_tokenizer().save_pretrained(root / "model")
    (root / "text.txt").write_text("A text to calibrate on, of more than one chunk. " * 3)
    options = ["--generate", "--context", "64", "--fp16", "--quantize", "int8"]
    options += ["--calibration", str(root / "text.txt"), "-o", str(root / "program")]
    assert main(["export", f"hf:{root / 'model'}", *options]) == 0
    return root / "program"


def piped(data):
    return io.TextIOWrapper(io.BytesIO(data), "cp1252")


def test_a_quantised_chat_from_the_terminal(folder, monkeypatch, capsys):
    program = wgtorch.load(folder)
    assert Quantization.of(program).inputs == "calibration"
    assert Quantization.of(program).costliest
    assert {program.tensor(each.read).dtype for each in program.state} == {"float16"}
    said = [{"role": "user", "content": "hi"}]
    with wgtorch.Generator(program) as generator:
        first = "".join(generator.chat(said, max_new_tokens=4))
        said += [{"role": "assistant", "content": first}, {"role": "user", "content": "more"}]
        second = "".join(generator.chat(said, max_new_tokens=4))
        (token,) = generator.generate([40, 41, 42], max_new_tokens=1)
    assert [token] == greedy(decoder(), [40, 41, 42], max_new_tokens=1)

    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", piped("hi\r\n\nmore\n/new\nhi \n".encode("utf-8-sig")))
    assert main(["generate", str(folder), "--max-new-tokens", "4", "--json"]) == 0
    replies = json.loads("[" + capsys.readouterr().out.replace("}\n{", "},{") + "]")
    assert [reply["text"] for reply in replies] == [first, second, first]
    assert replies[1]["reused"] > 0

    assert main(["generate", str(folder), "--prompt", "hi", "--max-new-tokens", "4"]) == 0
    assert "4 tokens at" in capsys.readouterr().err
    for options, cause in [
        (["--prompt", "x" * 99], "leaves no room"),
        (["--raw"], "give --prompt"),
        (["-i", "a.npy"], "no encoder"),
        (["--top-p", "2"], "top_p must be"),
    ]:
        assert main(["generate", str(folder), *options]) == 2
        assert cause in capsys.readouterr().err


def test_standard_input_that_cannot_be_read(folder, monkeypatch, capsys):
    for stdin, cause in [(None, "is closed"), (piped("hi".encode("utf-16")), "not UTF-8")]:
        monkeypatch.setattr("sys.stdin", stdin)
        assert main(["generate", str(folder)]) == 2
        assert cause in capsys.readouterr().err


def test_calibration_text_as_windows_saves_it(tmp_path):
    (tmp_path / "text.txt").write_bytes("a\r\nb".encode("utf-8-sig"))
    assert read_prompts([tmp_path]) == ["a\nb"]
    (tmp_path / "blank.txt").write_bytes("\r\n".encode("utf-8-sig"))
    with pytest.raises(wgtorch.WgtorchError, match=r"blank\.txt is empty"):
        read_prompts([tmp_path])


def test_other_weights_keep_the_generation_config(tmp_path):
    model = decoder(layers=1)
    model.generation_config.update(eos_token_id=[1, 7], repetition_penalty=1.3)
    model.save_pretrained(tmp_path)
    loaded = load_model(f"hf:{tmp_path}", tmp_path / "model.safetensors")
    facts = facts_of(loaded.module, 16, None)
    assert (facts.end_tokens, facts.settings.repetition_penalty) == ((1, 7), 1.3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--context", "9"], "needs --generate"), (["--generate", "--input", "1"], "takes none of")],
)
def test_flags_that_do_not_go_together(options, cause, capsys):
    assert main(["export", "hf:nothing", "-o", "nowhere", *options]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_an_encoder_decoder_in_fp16_and_int8(device):
    model, source = encoder_decoder(), list(range(40, 61))
    program = wgtorch.export_generator(
        model, context=32, precision="fp16", quantize="int8", calibration=[source, np.arange(9)]
    )
    with wgtorch.Generator(program, device) as generator:
        assert list(generator.generate(source, max_new_tokens=2)) == greedy(
            model, source, max_new_tokens=2
        )
