"""The cache saves a second load its work, and can never change an answer."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import platformdirs
import pytest

import wgtorch
from tests.runtime.programs import Net, eager, noise
from wgtorch import cache
from wgtorch.ops import operator
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.runtime.compiler import caching
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.compiler.plan import Plan
from wgtorch.runtime.gpu import tuning_file

X = noise(2, 3, 4, 4)


def model(gain=2.0):
    """The gain is written into a shader, and the norm's vectors into a table."""
    net = Net()
    y = net.conv(net.input("x", X.shape), 5, 3)
    vectors = [net.constant(np.abs(noise(5, seed=n))) for n in range(4)]
    y, _, _ = net.op("_native_batch_norm_legit_no_training", y, *vectors, 0.1, 1e-5)
    return net.build([net.op("mul.Tensor", y, net.constant(np.float32([gain])))])


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("WGTORCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "compiled"


def entry_of(name):
    return cache.folder() / "compiled" / cache._file_name(str(name))


@pytest.fixture
def compiles(monkeypatch, device):
    """Loads and runs a program, checks its answer, and says whether it was compiled."""
    compiled = []

    def counted(*args, **kwargs):
        compiled.append(args)
        return compile_program(*args, **kwargs)

    def run(path, **options):
        compiled.clear()
        program = wgtorch.load(path)
        with wgtorch.Runner(program, device, **options) as runner:
            expected = eager(program, X)[program.output_ids[0]]
            np.testing.assert_allclose(runner.run(X)[0], expected, atol=1e-4)
        return bool(compiled)

    monkeypatch.setattr(caching, "compile_program", counted)
    return run


def test_a_plan_survives_its_json():
    plan = compile_program(model())
    assert Plan.from_json(msgspec.json.encode(plan.to_json())) == plan


def test_whatever_decides_a_plan_is_in_its_key(tmp_path, compiles, device, monkeypatch):
    path = model().save(tmp_path / "model")
    assert [compiles(path), compiles(path)] == [True, False]
    assert compiles(path, fuse=False)
    assert compiles(path, choices={"convolution": "direct-2x4-16x8x1-k8"})
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, storage_buffers=7))
    assert [compiles(path), compiles(path)] == [True, False]
    assert compiles(model(3.0).save(tmp_path / "model"))
    monkeypatch.setattr(cache, "_code_digest", lambda: b"another release")
    assert compiles(path)


def test_weights_damaged_after_a_load_are_still_refused(tmp_path, compiles):
    path = model().save(tmp_path / "model")
    compiles(path)
    weights = path.with_name("weights.bin")
    weights.write_bytes(b"\1\2\3" + weights.read_bytes()[3:])
    for _ in range(2):
        with pytest.raises(wgtorch.WgtorchError, match="SHA-256"):
            wgtorch.load(path)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b.replace(b"2.0f", b"7.0f")]
)
def test_a_damaged_entry_is_made_again(tmp_path, compiles, entries, damage):
    path = model().save(tmp_path / "model")
    compiles(path)
    for entry in entries.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(path), compiles(path)] == [True, False]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("HOME", os.devnull), ("WGTORCH_CACHE", os.devnull), ("WGTORCH_CACHE_MB", "0")],
)
def test_no_cache_only_costs_time(tmp_path, compiles, monkeypatch, variable, value):
    if variable == "HOME":
        monkeypatch.delenv("WGTORCH_CACHE")
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(variable, value)
    path = model().save(tmp_path / "model")
    assert [compiles(path), compiles(path)] == [True, True]


def test_a_users_operator_is_never_answered_from_the_cache(tmp_path, device):
    for factor in (2.0, 3.0):
        scale = operator("example.scale.default", "Tensor x")
        scale(lambda graph, x, factor=factor: graph.pointwise("scale", "a * b", [x, factor]))
        try:
            net = Net()
            net.build([net.call("example.scale.default", net.input("x", X.shape))]).save(tmp_path)
            with wgtorch.Runner(wgtorch.load(tmp_path), device) as runner:
                np.testing.assert_array_equal(runner.run(X)[0], X * factor)
        finally:
            del OPERATORS["example.scale.default"]


def test_the_limit_drops_the_least_recently_used_and_no_tuning_file(entries, device, monkeypatch):
    monkeypatch.setenv("WGTORCH_CACHE_MB", "1")
    os.utime(tuning_file.update(device.info, {"a problem": "a kernel"}), (0, 0))
    for age, name in enumerate("abc"):
        cache.write(name, bytes(300_000))
        os.utime(entry_of(name), (age, age))
    assert cache.read("a")
    cache.write("d", bytes(300_000))
    cache.write("too_large", bytes(2**20))
    assert set(entries.iterdir()) == set(map(entry_of, "acd"))
    assert tuning_file.load(device.info) == {"a problem": "a kernel"}


def test_small_entries_do_not_pile_up(entries):
    entries.mkdir(parents=True, exist_ok=True)
    for age in range(1100):
        entry_of(age).touch()
        os.utime(entry_of(age), (age, age))
    cache.write("new", b"plan")
    assert set(entries.iterdir()) == set(map(entry_of, ["new", *range(101, 1100)]))


def test_only_its_own_files_are_counted_and_removed(entries, monkeypatch):
    monkeypatch.setenv("WGTORCH_CACHE_MB", "1")
    cache.write("kept", b"plan")
    own = entry_of(cache.key(b"")).name
    names = "model.bin", "f" * 64, f"{own}.bak", f"x{own}", f"{own[:-16]}{'0' * 16}", ".a.partial"
    theirs = [entries / name for name in names]
    draft = entries / f".{own}.0123abcd.partial"
    for path in (*theirs, draft):
        path.write_bytes(bytes(2**21))
    entry_of("folder").mkdir()
    os.utime(draft, (0, 0))
    cache.write("new", b"plan")
    assert set(entries.iterdir()) == {*theirs, *map(entry_of, ["kept", "new", "folder"])}


@pytest.mark.parametrize("text", ["~/x", '"~/x"', "'~/x'", " ~/x\r", "$HOME/x", "${HOME}/x", "x"])
def test_the_folder_as_an_env_file_gives_it(tmp_path, monkeypatch, text):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WGTORCH_CACHE", text)
    monkeypatch.setenv("WGTORCH_CACHE_MB", '"1" ')
    cache.write("a", b"plan")
    assert [path.relative_to(tmp_path).parts for path in tmp_path.glob("*/*")] == [
        ("x", "compiled")
    ]


def test_an_empty_folder_is_the_usual_one_and_an_unknown_one_is_named(monkeypatch):
    for text in ("", '""', " "):
        monkeypatch.setenv("WGTORCH_CACHE", text)
        assert cache.folder() == platformdirs.user_cache_path("wgtorch")
    monkeypatch.setenv("WGTORCH_CACHE", "$NOT_SET_HERE/x")
    with pytest.raises(wgtorch.WgtorchError, match="unknown user or variable"):
        cache.folder()


def test_writers_that_share_a_cache_see_whole_entries_or_none(monkeypatch):
    monkeypatch.setenv("WGTORCH_CACHE_MB", "1")

    def churn(number):
        name = str(number % 7)
        cache.write(name, name.encode() * 300_000)
        return cache.read(name) in (None, name.encode() * 300_000)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(churn, range(100)))
