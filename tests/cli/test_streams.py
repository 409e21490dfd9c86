"""Commands whose reader has gone, or whose terminal is not UTF-8."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from tests.program.samples import doubling, network, random
from wgtorch.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream:
        yield stream


def unread(words):
    with closed_pipe() as out, closed_pipe() as err, redirect_stdout(out), redirect_stderr(err):
        return main(words.split())


@pytest.mark.parametrize(
    ("words", "status", "written"),
    [
        ("--help", 0, None),
        ("--version", 0, None),
        ("run --nonsense", 2, None),
        ("run absent", 2, None),
        ("devices", 0, None),
        ("inspect p --json", 0, None),
        ("run p -i x.npy -o y.npy", 0, "y.npy"),
        ("bundle p -o site", 0, "site/bundle.json"),
        ("verify p --json - --html report.html", 0, "report.html"),
    ],
)
def test_a_closed_pipe_changes_neither_files_nor_status(words, status, written):
    doubling((2,)).save("p")
    np.save("x.npy", random(2))
    assert unread(words) == status
    assert written is None or Path(written).stat().st_size


@pytest.mark.parametrize(("limits", "status"), [("", 0), ("--rtol 1e-12 --atol 1e-12", 1)])
def test_verify_gives_its_verdict_through_a_closed_pipe(limits, status):
    network(dtype="float16").save("p")
    assert unread(f"verify p --all --json report.json {limits}") == status
    assert json.loads(Path("report.json").read_text())["ok"] == (status == 0)


def test_the_process_ends_quietly_after_a_closed_pipe():
    command = [sys.executable, "-m", "wgtorch", "inspect", "--operators"]
    with closed_pipe() as out:
        finished = subprocess.run(command, stdout=out, stderr=subprocess.PIPE)
    assert (finished.returncode, finished.stderr) == (0, b"")


@pytest.mark.parametrize("closed", ["stdin", "stdout", "stderr"])
def test_a_closed_stream_changes_neither_files_nor_status(closed, monkeypatch, capsys):
    doubling((2,)).save("p")
    np.save("x.npy", random(2))
    monkeypatch.setattr(sys, closed, None)
    for words in ("--help", "devices", "run p -i x.npy -o y.npy", "convert p --fp16 -o q"):
        assert main(words.split()) == 0
    assert main(["inspect", "absent"]) == 2
    assert "absent" not in capsys.readouterr().out
    np.testing.assert_array_equal(np.load("y.npy"), 2 * np.load("x.npy"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_no_file_takes_the_number_of_a_closed_stream():
    Path("noisy.py").write_text("import os\nfile = open('mine', 'w')\nos.write(2, b'noise')")
    script = '"$0" -m wgtorch --import noisy.py inspect --operators 2>&-'
    assert subprocess.run(["sh", "-c", f"{script} <&- >&-", sys.executable]).returncode == 0
    assert Path("mine").read_text() == ""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_lost_to_a_full_disk_is_an_error(capsys):
    with open("/dev/full", "w") as full, redirect_stdout(full):
        assert main(["--version"]) == 2
    assert "No space left" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "shown"),
    [("ascii", r"caf\xe9 \u732b"), ("cp1252", r"café \u732b"), ("shift_jis", r"caf\xe9 猫")],
)
def test_a_terminal_gets_escapes_for_the_characters_that_it_lacks(encoding, shown):
    doubling((2,), metadata={"labels": ["café 猫", "dog"]}).save("p")
    np.save("x.npy", random(2))
    for words, status, expected in (
        (["run", "p", "-i", "x.npy"], 0, shown),
        (["inspect", "p"], 0, shown),
        (["inspect", "café 猫"], 2, shown),
        (["verify", "--help"], 0, "Usage"),
    ):
        terminal = io.TextIOWrapper(io.BytesIO(), encoding)
        with redirect_stdout(terminal), redirect_stderr(terminal):
            assert main(words) == status
        assert expected in terminal.buffer.getvalue().decode(encoding)
