"""Several writers in one folder, and finding the bundles in one."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from wgtorch import writing
from wgtorch.web import folder
from wgtorch.web.folder import find_bundles, write_folder


@pytest.mark.parametrize("lock_file", [False, True], ids=["this system's lock", "Windows' way"])
def test_two_writers_take_turns(tmp_path, monkeypatch, lock_file):
    if lock_file:
        monkeypatch.setattr(writing, "sys", SimpleNamespace(platform="win32"))
        monkeypatch.setattr(writing.tempfile, "tempdir", str(tmp_path))
    site = tmp_path / "site"
    write_folder(site, {}, {"data/a": b"a"})
    paused, overtaken = threading.Event(), threading.Event()

    def write_file(path, content):
        if not paused.is_set():
            paused.set()
            overtaken.wait(0.3)
        writing.write_file(path, content)

    # The first has found data/a in place. If the second gets in now, it removes that file.
    monkeypatch.setattr(folder, "write_file", write_file)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(write_folder, site, {}, {"data/a": b"a", "data/b": b"b"})
        assert paused.wait(60)
        write_folder(site / "data/..", {}, {"data/c": b"c"})
        overtaken.set()
        first.result()
    assert list(json.loads((site / "bundle.json").read_text())["files"]) == ["data/c"]
    assert sorted(path.name for path in site.rglob("*")) == ["bundle.json", "c", "data"]


def test_finds_the_nearest_bundles_that_a_server_would_show(tmp_path):
    for name in (".hidden", "models/a", "models/b", "models/a/old"):
        write_folder(tmp_path / name, {}, {})
    (tmp_path / "link").symlink_to(tmp_path / "models/a")
    (tmp_path / "bundle.json").write_text("[]")
    assert find_bundles(tmp_path) == [tmp_path / "models/a", tmp_path / "models/b"]
    assert find_bundles(tmp_path / "models/a") == [tmp_path / "models/a"]
