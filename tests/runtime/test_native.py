"""Notices when wgpu-py changes one of the private things that native.py and patches.py use."""

import inspect
import re
import tomllib
from pathlib import Path

import pytest
import wgpu
from cffi.cparser import Parser
from packaging.requirements import Requirement

from wgtorch.runtime.gpu import backends, native
from wgtorch.runtime.gpu.loaded import LoadedPlan

ROOT = Path(__file__).parents[2]


def test_wgpu_is_in_the_pinned_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (pin,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "wgpu")
    assert any(clause.operator == "<" for clause in pin.specifier)
    assert wgpu.__version__ in pin.specifier


@pytest.fixture(params=["wgpu", "dawn"])
def backend(request):
    if request.param == "wgpu":
        return backends.WGPU
    pytest.importorskip("wgpudawn", reason="needs the extra wgtorch[dawn]")
    return backends.dawn()


def test_every_native_name_exists(backend):
    source = inspect.getsource(native) + inspect.getsource(type(backend))
    names = set(re.findall(r"\b(?:lib|checked)\.(\w+)", source))
    assert len(names) > 15
    assert [name for name in names if not hasattr(backend.lib, name)] == []


@pytest.mark.parametrize("name", ["GPUShaderModule", "GPUCommandEncoder", "GPUCommandBuffer"])
def test_wrappers_still_take_a_handle(name, backend):
    parameters = inspect.signature(getattr(backend.api, name)).parameters
    assert list(parameters) == ["label", "internal", "device"]


@pytest.mark.parametrize(
    "text", ["WGPULimits *", "WGPUBindGroupEntry[]", "void(WGPUStringView, void *)", "uint8_t[4]"]
)
def test_the_quick_type_parser_agrees_with_cffi(text):
    parser = backends.WGPU.ffi._parser
    assert parser.parse_type(text) == Parser.parse_type(parser, text)


def test_an_unchecked_shader_runs_and_a_broken_one_raises(device, monkeypatch):
    from tests.runtime.programs import long_chain, noise
    from wgtorch import Runner

    with pytest.raises(device.backend.package.GPUValidationError):
        device.backend.shader(device.gpu, "fn broken(", checked=False)
    monkeypatch.setattr(device, "software", False)
    monkeypatch.setattr(device, "_compiling", device._start_compiling)
    with Runner(long_chain(1), device) as runner:
        assert (runner.run(noise(4, 4))[0] == 2 * noise(4, 4)).all()


def test_an_awaited_run_goes_in_growing_parts_where_submitting_is_slow(device, monkeypatch):
    from tests.runtime.programs import long_chain, noise
    from wgtorch import Runner

    submitted, submit = [], native.submit
    monkeypatch.setattr(device.backend, "translates_at_submit", True)
    monkeypatch.setattr(native, "FIRST_PART", 4)
    with Runner(long_chain(), device) as runner:
        monkeypatch.setattr(native, "submit", lambda *a: (submitted.extend(a[1]), submit(*a)))
        assert (runner.run(noise(4, 4))[0] == 2**20 * noise(4, 4)).all()
        assert (runner.dispatch_count, len(submitted[-1])) == (20, 3)
        runner.submit(noise(4, 4))
        assert not isinstance(submitted[-1], tuple)


def test_objects_are_still_released_when_collected(backend):
    assert backend.api.GPUBuffer.__del__ is backend.package.GPUObjectBase.__del__


def test_private_calls_stay_in_two_files():
    folder = Path(inspect.getfile(LoadedPlan)).parent
    users = [p.name for p in folder.glob("*.py") if re.search(r"\._internal|\._ffi", p.read_text())]
    assert sorted(users) == ["backends.py", "native.py"]
