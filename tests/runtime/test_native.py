"""Notices when wgpu-py changes one of the private things that native.py and patches.py use."""

import inspect
import re
import tomllib
from pathlib import Path

import pytest
import wgpu
from cffi.cparser import Parser
from packaging.requirements import Requirement

from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.loaded import LoadedPlan

ROOT = Path(__file__).parents[2]


def test_wgpu_is_in_the_pinned_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (pin,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "wgpu")
    assert any(clause.operator == "<" for clause in pin.specifier)
    assert wgpu.__version__ in pin.specifier


def test_every_native_name_exists():
    names = set(re.findall(r"\b(?:lib|_checked)\.(\w+)", inspect.getsource(native)))
    assert len(names) > 15
    assert [name for name in names if not hasattr(native.lib, name)] == []


@pytest.mark.parametrize("name", ["GPUShaderModule", "GPUCommandEncoder", "GPUCommandBuffer"])
def test_wrappers_still_take_a_handle(name):
    parameters = inspect.signature(getattr(native._api, name)).parameters
    assert list(parameters) == ["label", "internal", "device"]


@pytest.mark.parametrize(
    "text", ["WGPULimits *", "WGPUBindGroupEntry[]", "void(WGPUStringView, void *)", "uint8_t[4]"]
)
def test_the_quick_type_parser_agrees_with_cffi(text):
    assert native.ffi._parser.parse_type(text) == Parser.parse_type(native.ffi._parser, text)


def test_an_unchecked_shader_runs_and_a_broken_one_raises(device, monkeypatch):
    from tests.runtime.programs import long_chain, noise
    from wgtorch import Runner

    with pytest.raises(wgpu.GPUValidationError):
        native.unchecked_shader(device.gpu, "fn broken(")
    monkeypatch.setattr(device, "software", False)
    monkeypatch.setattr(device, "_compiling", device._start_compiling)
    with Runner(long_chain(1), device) as runner:
        assert (runner.run(noise(4, 4))[0] == 2 * noise(4, 4)).all()


def test_objects_are_still_released_when_collected():
    assert native._api.GPUBuffer.__del__ is wgpu.GPUObjectBase.__del__


def test_private_calls_stay_in_one_file():
    folder = Path(inspect.getfile(LoadedPlan)).parent
    users = [p.name for p in folder.glob("*.py") if re.search(r"\._internal|\._ffi", p.read_text())]
    assert users == ["native.py"]
