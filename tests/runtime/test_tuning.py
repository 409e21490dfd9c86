import json

import numpy as np
import pytest

from tests.runtime.programs import Net, noise
from wgtorch import Runner, WgtorchError
from wgtorch.cli import main
from wgtorch.program.model import Source
from wgtorch.runtime.gpu import timing, tuning, tuning_file
from wgtorch.runtime.gpu.device import open_device

KEY = "rows 6x40 -> 6x40"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WGTORCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def program():
    net = Net()
    x = net.input("x", (6, 40))
    return net.build([net.call("aten._softmax.default", x, 1, False, source=Source("head.gate"))])


@pytest.fixture
def last_is_fastest(monkeypatch):
    monkeypatch.setattr(tuning, "measure", lambda _, steps: 1 / np.arange(1, len(steps) + 1))


def kernel(program):
    with Runner(program) as runner:
        np.testing.assert_allclose(runner.run(noise(6, 40))[0].sum(1), 1, rtol=1e-5)
        return runner.plan.dispatches[0]


@pytest.mark.usefixtures("last_is_fastest")
def test_later_runs_use_the_saved_choice(program, tmp_path):
    before = kernel(program)
    assert main(["tune", str(program.save(tmp_path / "program"))]) == 0
    assert kernel(program).kernel == before.candidates[-1] != before.kernel


@pytest.mark.usefixtures("last_is_fastest")
def test_a_fast_wrong_kernel_is_not_chosen(program, tmp_path, monkeypatch, capsys):
    device, candidates = open_device(), kernel(program).candidates
    compile_all = device.pipelines

    def spoil_the_last(sources):
        spoilt = sources[-1].replace("1.0 / total", "1.01 / total")
        return compile_all([*sources[:-1], spoilt] if len(sources) > 1 else sources)

    monkeypatch.setattr(device, "pipelines", spoil_the_last)
    assert main(["tune", str(program.save(tmp_path / "program"))]) == 1
    assert f"{candidates[-1]} gave another answer" in capsys.readouterr().out
    assert tuning_file.load(device.info) == {KEY: candidates[-2]}


def test_every_candidate_is_timed(program, device):
    (result,) = tuning.tune(program, device)
    assert len(result.microseconds) >= 5
    assert min(result.microseconds.values()) > 0
    assert result.rejected == ()


def test_a_version_1_file_opens_and_keeps_its_entries(program):
    adapter = open_device().info
    file = tuning_file.path(adapter)
    file.parent.mkdir()
    file.write_text(json.dumps({"version": 1, "choices": {KEY: "team-32", "other": "retired"}}))
    assert kernel(program).kernel == "team-32"
    tuning_file.update(adapter, {KEY: "team-8"})
    assert tuning_file.load(adapter) == {KEY: "team-8", "other": "retired"}


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 2, "choices": {}}'])
def test_a_damaged_file_is_named(program, text):
    file = tuning_file.path(open_device().info)
    file.parent.mkdir()
    file.write_text(text)
    with pytest.raises(WgtorchError, match=file.name):
        Runner(program)


def test_bench(program, tmp_path, capsys):
    saved, trace = str(program.save(tmp_path / "program")), tmp_path / "trace.json"
    assert main(["bench", saved, "--runs", "3", "--json", "--trace", str(trace)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["memory_bytes"] == {"weights": 0, "activations": 2 * 6 * 40 * 4}
    assert list(report["latency_ms"].values()) == sorted(report["latency_ms"].values())
    (row,), (event,) = report["dispatches"], json.loads(trace.read_text())["traceEvents"]
    assert row["module"] == event["name"] == "head.gate"
    assert row["gigabytes_per_second"] * row["microseconds"] * 1e3 == pytest.approx(2 * 6 * 40 * 4)
    assert main(["bench", saved, "--runs", "1"]) == 0
    assert "head.gate" in capsys.readouterr().out


def test_timestamps_that_are_all_zero(program, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "download", lambda device, buffer, size: np.zeros(size, np.uint8))
    saved = str(program.save(tmp_path / "program"))
    assert main(["bench", saved, "--runs", "1"]) == 0
    output = capsys.readouterr().out
    assert "gave no timestamps" in output
    assert "head.gate" not in output
    assert main(["tune", saved]) != 0
    assert "zero" in capsys.readouterr().err
    assert not tuning_file.path(open_device().info).exists()


def test_a_command_buffer_has_at_most_512_timed_passes(device, monkeypatch):
    sizes, timestamps = [], timing._timestamps

    def counted(device, passes):
        sizes.append(len(passes))
        return timestamps(device, passes)

    monkeypatch.setattr(timing, "_timestamps", counted)
    assert timing.time_passes(device, [[]] * 600).shape == (600,)
    assert sizes == [512, 88]
