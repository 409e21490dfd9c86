"""Lists, long texts and labels files, on programs whose answers are plain."""

import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

from tests.operators.variable import size
from tests.tasks import programs
from wgtorch import Pipeline, WgtorchError, export
from wgtorch.cli.options.tasks import read_labels
from wgtorch.program.generation import Tokenizing
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Task
from wgtorch.tasks.text import Tokenizer

DRAW = random.Random(0)
TEXTS = [" ".join(DRAW.choices(["good", "bad", "ann"], k=DRAW.randint(1, 14))) for _ in range(19)]


def noting(monkeypatch, owner, name, note):
    """What `note` makes of the first argument of each call of a method."""
    notes, method = [], getattr(owner, name)

    def noted(self, *args, **kwargs):
        notes.append(note(args[0]))
        return method(self, *args, **kwargs)

    monkeypatch.setattr(owner, name, noted)
    return notes


@pytest.mark.parametrize("padding", ["right", "left", "none", None])
def test_a_list_is_batched_by_length_with_the_same_answers(device, monkeypatch, padding):
    runs = noting(monkeypatch, Runner, "run", np.shape)
    program = programs.embedder(batch=size("batch", 1, 8, 2), padding=padding)
    with Pipeline(program, device) as embed:
        together, batches = embed(TEXTS), list(runs)
        np.testing.assert_allclose(together, [embed(text) for text in TEXTS], atol=1e-6)
        assert embed([]).size == 0
    lengths = sorted((len(text.split()) + 2 for text in TEXTS), reverse=True)
    if padding in ("right", "left"):
        assert batches == [(8, lengths[0]), (8, lengths[8]), (3, lengths[16])]
    else:  # Nothing shows that padding is harmless, so only equal lengths share a batch.
        assert batches == [(lengths.count(n), n) for n in dict.fromkeys(lengths)]


@pytest.mark.parametrize(
    ("bad", "message"),
    [(3, "reads text"), ("bad " * 15, "17 tokens"), ("\ud800", "Unicode"), (("a", "b"), "a pair")],
    ids=range(4),
)
def test_a_bad_item_is_named_before_any_work(device, monkeypatch, bad, message):
    runs = noting(monkeypatch, Runner, "run", np.shape)
    with Pipeline(programs.embedder(), device) as embed:
        with pytest.raises(WgtorchError, match=f"item 3 of 4: .*{message}"):
            embed(["good", "bad", bad, "good"])
        assert runs == []


def test_a_huge_text_is_refused_or_cut_without_being_tokenised(device, monkeypatch):
    text, read = "good " * 7 + "bad " * 2_500_000, noting(monkeypatch, Tokenizer, "encoding", len)
    with (
        Pipeline(programs.embedder(), device) as embed,
        pytest.raises(WgtorchError, match="far more"),
    ):
        embed(text)
    for side, expected in (("right", [21 / 16, 28 / 16, 0]), ("left", [0, 56 / 16, 0])):
        with Pipeline(programs.embedder(truncate=side), device) as embed, pytest.warns(match="cut"):
            np.testing.assert_allclose(embed(text), expected, atol=1e-6)
    assert max(read) < 10_000


def test_a_text_is_never_cut_shorter_than_its_library_cuts_it(device):
    program = programs.embedder(truncate="right", max_tokens=99)
    with Pipeline(program, device) as embed, pytest.raises(WgtorchError, match=r"length=1\.\.99"):
        embed("good " * 20)


@pytest.mark.parametrize("counts", [(3, 1200), (1200, 3), (1200, 1050), (850, 1200), (9, 9)])
def test_a_long_pair_is_cut_as_if_it_were_tokenised_whole(counts):
    program = programs.sentiment()
    task = dataclasses.replace(Task.of(program), pairs=True, truncate="right")
    pair = "good " * counts[0], "bad " * counts[1]
    with pytest.warns(match="cut"):
        (row,) = task.tokenised(Session(program, None), [pair])
    library = tokenizers.Tokenizer.from_str(programs.word_pieces())
    library.enable_truncation(16)
    whole = library.encode(*pair)
    assert (row.ids.tolist(), row.types.tolist()) == (whole.ids, whole.type_ids)


def test_what_is_cut_off_a_pair_is_not_kept():
    pair = "good " * 300, "bad " * 300
    assert (
        len(Tokenizer(Tokenizing(programs.word_pieces())).truncated(pair, 16, "left").overflowing)
        < 20
    )


def test_threads_share_a_pipeline(device):
    with Pipeline(programs.embedder(truncate="right", max_tokens=8), device) as embed:
        with pytest.warns(match="cut"), ThreadPoolExecutor(4) as pool:
            together, alone = list(pool.map(embed, TEXTS)), embed(TEXTS)
        np.testing.assert_array_equal(together, alone)


def test_similarities_grow_as_the_square_only_if_asked_for(command):
    programs.embedder(batch=size("batch", 1, 64, 2)).save("e")
    run = ["run", "e", "--json", "--text", *["good"] * 257]
    assert "similarities" not in command(*run).json
    assert np.shape(command(*run, "--similarities").json["similarities"]) == (257, 257)


def test_a_text_may_look_like_an_option_and_have_a_prompt(command):
    programs.embedder(prompts={"Some_name": "bad "}).save("e")
    run = ["run", "e", "--json", "--text", "good", "-5 degrees"]
    first, second = command(*run, "--prompt-name", "Some_name").json["answers"]
    assert (first["embedding"], second["input"]) == ([0.75, 1, 0], "-5 degrees")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n", "\t\r\n", "\xa0\n"])
def test_a_labels_file_as_people_save_it(tmp_path, encoding, end):
    labels = ["O", "B-PER", "café au lait"]
    (path := tmp_path / "labels.txt").write_bytes((end.join(labels) + 2 * end).encode(encoding))
    assert read_labels(path) == labels


@pytest.mark.parametrize(("name", "end"), [("labels.txt", "\r\n"), ("labels.csv", ",\r\n")])
def test_a_labels_file_as_a_spreadsheet_saves_it(tmp_path, name, end):
    (path := tmp_path / name).write_bytes(
        end.join(['"O"', '"tench, a fish"', '"7"" disc"']).encode()
    )
    assert read_labels(path) == ["O", "tench, a fish", '7" disc']


def test_a_comma_divides_columns_only_in_a_csv_file(tmp_path):
    for name in ("labels.txt", "labels.csv"):
        (tmp_path / name).write_text('cat\n1,dog\n"')
    assert read_labels(tmp_path / "labels.txt") == ["cat", "1,dog", '"']
    with pytest.raises(WgtorchError, match="line 2 has several columns"):
        read_labels(tmp_path / "labels.csv")


def test_a_mistyped_task_is_an_error_at_export():
    with pytest.raises(WgtorchError, match=r"must be one of .*not 'lables'"):
        export(lambda x: x, (np.ones((1, 2), np.float32),), metadata={"task": {"answer": "lables"}})
