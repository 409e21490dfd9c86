"""A save replaces both files or neither, whatever stops it."""

import hashlib
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import wgtorch
from tests.program.samples import edit, network, weights_of
from wgtorch import WgtorchError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")

# Each folder's save is stopped just before its nth change to the file system.
STOPPED_SAVES = """
import os, signal, sys, wgtorch
how, source, *folders = sys.argv[1:]
program = wgtorch.load(source)
for remaining, folder in enumerate(folders):
    if os.fork() == 0:
        def stop(event, arguments):
            global remaining
            if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
                remaining -= 1
                if remaining == -1 and how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if remaining == -1:
                    raise KeyboardInterrupt
        sys.addaudithook(stop)
        try:
            program.save(folder)
        except KeyboardInterrupt:
            os._exit(1)
        os._exit(0)
    print(os.wait()[1] == 0, flush=True)
"""

FULL_DISK = """
import resource, sys, wgtorch
program = wgtorch.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
try:
    program.save(sys.argv[2])
except wgtorch.WgtorchError as error:
    print(error)
"""


def python(*arguments):
    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def snapshot(folder):
    return {p.name: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.iterdir()}


@pytest.mark.parametrize("how", ["kill", "interrupt"])
def test_a_save_stopped_at_any_step(tmp_path, how):
    old, new = network(seed=1), network(seed=2)
    folders = [tmp_path / str(step) for step in range(18)]
    for folder in folders:
        # With no digest, as from another writer, a mismatched pair would load without complaint.
        edit(old.save(folder), lambda document: document.pop("weightsSha256"))
        (folder / "weights.bin.tmp").write_text("mine")
    finished = python(STOPPED_SAVES, how, new.save(tmp_path / "new"), *folders).split()
    assert finished[-1] == "True", "there are more steps than folders"

    commits = []
    for folder in folders:
        digest = json.loads((folder / "program.json").read_text()).get("weightsSha256")
        expected = weights_of(new if digest else old)
        commits.append(digest == hashlib.sha256(weights_of(new)).hexdigest())
        assert weights_of(wgtorch.load(folder)) == expected
        if (folder / "weights.bin").exists():  # What any other reader would find.
            assert (folder / "weights.bin").read_bytes() == expected
        old.save(folder)
        assert snapshot(folder).keys() == {"program.json", "weights.bin", "weights.bin.tmp"}
        assert (folder / "weights.bin.tmp").read_text() == "mine"
    assert [committed for committed, _ in itertools.groupby(commits)] == [False, True]


@pytest.mark.parametrize("room", [100, 1000], ids=["in the weights", "in the JSON"])
def test_a_full_disk_changes_nothing(tmp_path, room):
    folder = network(seed=1).save(tmp_path / "old").parent
    network(seed=3).save(folder / "program-other.json")
    before = snapshot(folder)
    complaint = python(FULL_DISK, network(seed=2).save(tmp_path / "new"), folder, room)
    assert complaint.startswith(f"cannot save to {folder}: File too large")
    assert snapshot(folder) == before


def test_a_folder_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "weights.bin").mkdir()
    with pytest.raises(WgtorchError, match="is a folder"):
        network().save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["weights.bin"]


def test_saves_and_loads_at_once_see_whole_programs(tmp_path):
    programs = [network(seed=seed) for seed in range(4)]

    def save_and_load(program):
        return weights_of(wgtorch.load(program.save(tmp_path)))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, programs * 10)) <= set(map(weights_of, programs))


def test_weights_of_no_program_are_left_alone(tmp_path):
    (tmp_path / "weights.bin").write_bytes(b"a checkpoint")
    with pytest.raises(WgtorchError, match=r"no program\.json beside it"):
        network().save(tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"a checkpoint"]
