import os
import sys
from pathlib import Path

import pytest

from wgtorch.writing import replacing, write_file

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses named pipes and /dev/fd")


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe, b"one ")
        with replacing(link) as draft, draft.open("wb") as file:
            file.write(b"owo")
            file.seek(0)
            file.write(b"t")
        assert reader.read() == b"one two"
    assert pipe.is_fifo()
    assert sorted(tmp_path.iterdir()) == [link, pipe]
    assert link.is_symlink()


def test_a_descriptor_that_leads_to_a_file_keeps_what_it_has(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as log:
        log.write(b"one ")
        write_file(Path(f"/dev/fd/{log.fileno()}"), b"two")
    assert (tmp_path / "log").read_bytes() == b"one two"
