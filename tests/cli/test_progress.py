"""What `export`, `convert` and `bundle` say while they work, and at the end."""

import shlex
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from tests.program.samples import doubling
from wgtorch.cli import progress
from wgtorch.cli.options.calibration import read_prompts
from wgtorch.stages import report_stage

NOISY = """
import logging, sys, warnings
import torch, tqdm

def net():
    warnings.warn("their warning")
    log = logging.Logger("library")
    log.addHandler(logging.StreamHandler())
    log.warning("their log")
    list(tqdm.tqdm(range(2), "their bar"))
    return torch.nn.Linear(64, 64)
"""


@pytest.mark.filterwarnings("default")
def test_an_export_is_brief_unless_asked(command):
    Path("noisy.py").write_text(NOISY)
    words = "export noisy.py:net --input nx64 --size n=1..4 --quantize int8 --fp16 -o"
    brief, full = (command(*words.split(), "my net", *more) for more in ([], ["--verbose"]))
    for noise in ("their warning", "their log", "their bar"):
        assert noise not in brief.err
        assert noise in full.err
    assert "warning: fp16 ranges are measured on made-up inputs" in brief.err
    for stage in ("Loading", "Capturing", "Checking", "Quantising to int8", "Converting to fp16"):
        assert stage in brief.err
    assert "\x1b" not in brief.err
    lines = brief.out.splitlines()
    assert len(lines) <= 8 < len(full.out.splitlines())
    assert f"{Path('my net/weights.bin').stat().st_size / 1e3:.1f} kB of weights" in lines[0]
    for fact in ("size n: 1 to 4", "int8 weights change the outputs", "fp16 changes the outputs"):
        assert fact in brief.out
    assert command(*shlex.split(lines[-1].partition("wgtorch ")[2])).status == 0


def test_the_next_command_names_one_program_of_several(command):
    doubling((2,)).save("p")
    finished = command("convert", "p", "--fp16", "-o", "p/program-fp16.json")
    assert finished.out.endswith(f"wgtorch verify {Path('p/program-fp16.json')}\n")


def test_a_log_hears_from_a_long_stage(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.01)
    said, deadline = "", time.monotonic() + 60
    with progress.stages("Loading", verbose=False):
        report_stage("Quantising", 3, 7)
        while "Quantising 3/7 (" not in (said := said + capsys.readouterr().err):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_terminal_gets_a_bar_with_its_stage(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    terminal = Console(file=sys.stderr, force_terminal=True, legacy_windows=False)
    monkeypatch.setattr(progress, "messages", terminal)
    with progress.stages("Loading", verbose=False):
        report_stage("Quantising [a]", 3, 7)
    shown = capsys.readouterr().err
    assert "Quantising [a] 3/7" in shown
    assert "━" in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--generate --fp16 --calibration empty.txt", "empty.txt is empty"),
        ("--generate --fp16 --calibration wide.txt", "wide.txt: calibration must be UTF-8"),
        ("--generate --context 2", "--context"),
        ("--fp16 --calibration empty.npy", "empty.npy is empty"),
        ("--fp16 --calibration cut.npy", "cut.npy: cannot read it"),
        ("--fp16 --calibration wide.txt", "only --generate calibrates on text"),
        ("--fp16 --calibration absent", "absent: no such file"),
        ("--fp16 --budget -1", "--budget"),
        ("--labels absent.txt", "absent.txt: no such file"),
        ("--interpolation sharp", "sharp"),
        ("-o theirs", "is not a program"),
    ],
)
def test_a_bad_argument_is_named_before_the_model_is_loaded(command, flags, message):
    Path("empty.txt").write_text("\ufeff \r\n", "utf-8")
    Path("wide.txt").write_text("Hello", "utf-16-le")
    Path("empty.npy").touch()
    np.save("cut.npy", np.ones(9))
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:-9])
    Path("theirs").mkdir()
    Path("theirs/program.json").write_text("{}")
    finished = command("export", "unread.py:net", "-o", "out", *flags.split())
    assert finished.status == 2
    assert message in finished.err


@pytest.mark.parametrize("saved", ["é\nb", "\ufeffé\r\nb\r\n", "é\rb\r\r \r"])
def test_calibration_text_as_editors_save_it(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved.encode())
    assert read_prompts([tmp_path]) == ["é\nb"]
