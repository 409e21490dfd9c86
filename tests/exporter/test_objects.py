"""The user's own objects: export leaves them as they were, and says what it cannot take."""

import functools
import pickle
import random
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import wgtorch
from tests.exporter.support import Holder
from wgtorch import WgtorchError

GENERATORS = {
    "numpy": (lambda: np.random.default_rng(0), lambda g: g.normal()),
    "numpy's older": (lambda: np.random.RandomState(0), lambda g: g.normal()),
    "a coin, in a list": (lambda: [random.Random(0)], lambda g: g[0].random() < 0.5),
    "torch": (torch.Generator, lambda g: torch.randn(3, generator=g)),
}


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("check", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_generator_of_the_modules_own_is_refused_and_not_advanced(name, check):
    make, draw = GENERATORS[name]
    module = Holder(lambda self, x: x + draw(self.source), source=make())
    with pytest.raises(WgtorchError, match="draws random numbers"):
        wgtorch.export(module, torch.ones(3), check=check)
    torch.testing.assert_close(draw(module.source), draw(make()))


def test_a_generator_as_an_argument_is_refused():
    with pytest.raises(WgtorchError, match="draws random numbers"):
        wgtorch.export(lambda x, g: x + g.normal(), (torch.ones(3), np.random.default_rng(0)))


def test_global_random_state_is_left_alone():
    def states():
        return pickle.dumps(
            (np.random.get_state(), random.getstate(), torch.get_rng_state().numpy())
        )

    before = states()
    wgtorch.export(lambda x: x + (np.random.rand() + random.random() > 2), torch.ones(3))
    assert states() == before


def test_what_forward_stores_at_any_depth_is_taken_back():
    def forward(self, x):
        self.log.recent.append(x)
        self.log.by_name["x"].append(x)
        self.log.counts[0] += 1
        return x + 1

    log = SimpleNamespace(recent=deque(), by_name={"x": []}, counts=np.zeros(1))
    wgtorch.export(Holder(forward, log=log), torch.ones(3))
    assert (list(log.recent), log.by_name, log.counts[0]) == ([], {"x": []}, 0)


def test_a_state_inside_another_object_is_refused():
    def forward(self, x):
        self.clock.step += 1
        return x * self.clock.step

    module = Holder(forward, clock=SimpleNamespace(step=0))
    with pytest.raises(WgtorchError, match=r"state \('clock'\)"):
        wgtorch.export(module, torch.ones(3))
    assert module.clock.step == 0


def test_tensors_that_an_eager_run_changes_are_put_back():
    total = torch.zeros(3)

    def forward(self, x):
        if not torch.compiler.is_compiling():
            total.add_(x)
            self.layer.bias.data.zero_()
            self.layer.weight.data = self.layer.weight.data.sign()
        return self.layer(x)

    module = Holder(forward, layer=nn.Linear(3, 3))
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(WgtorchError, match="differs from the module"):
        wgtorch.export(module, torch.ones(3))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not total.any()


def test_a_cached_function_is_not_left_with_a_fake_tensor(exports):
    ramp = functools.cache(torch.arange)
    exports(lambda x: x * ramp(3), torch.randn(3))
    assert type(ramp(3)) is torch.Tensor


def test_a_key_value_cache_as_an_argument():
    from transformers import DynamicCache

    def attend(x, cache):
        return cache.update(x, x, 0)[0].sum(2)

    x, cache = torch.randn(1, 2, 3, 4), DynamicCache()
    with pytest.warns(UserWarning, match="changes its DynamicCache argument") as caught:
        wgtorch.export(attend, (x, cache))
    assert not any("result" in str(warning.message) for warning in caught)
    assert cache.get_seq_length() == 0
    attend(x, cache)
    with pytest.raises(
        WgtorchError, match="DynamicCache that holds tensors, which would be frozen"
    ):
        wgtorch.export(attend, (x, cache))
    assert torch.equal(cache.layers[0].keys, x)


@pytest.mark.parametrize(
    ("nested", "count"), [(True, 1), pytest.param(False, 0, marks=pytest.mark.slow)]
)
def test_padded_positions_of_transformer_encoders_get_one_warning(nested, count):
    def forward(self, x, padding):
        return self.encoder(self.encoder(x, None, padding), src_key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    module = Holder(forward, encoder=nn.TransformerEncoder(layer, 1, None, nested)).eval()
    with warnings.catch_warnings(record=True, action="always") as caught:
        wgtorch.export(module, (torch.randn(1, 3, 4), torch.tensor([[False, False, True]])))
    assert sum("zeros at padded positions" in str(w.message) for w in caught) == count
    assert not module.encoder._forward_pre_hooks


def test_an_argument_may_hold_a_module(exports):
    parts = SimpleNamespace(layers=[nn.Linear(3, 2)])
    exports(lambda x, parts: parts.layers[0](x), torch.randn(3), parts)


@pytest.mark.filterwarnings("ignore")  # torch deprecates TorchScript.
def test_torchscript_that_does_no_harm_is_exported(exports):
    parts = {
        "unused": torch.jit.script(nn.Tanh()),
        "traced": torch.jit.trace(nn.ReLU(), torch.ones(1)),
    }
    exports(Holder(lambda self, x: self.traced(x), **parts), torch.randn(9))


class Difference(nn.Module):
    def forward(self, a, b):
        return a - 2 * b


def test_a_pt2_made_from_one_tensor_given_twice(tmp_path):
    x = torch.randn(3)
    torch.export.save(torch.export.export(Difference(), (x, x)), tmp_path / "model.pt2")
    with pytest.raises(WgtorchError, match=r"same tensor for the inputs 'a' and 'b'.*never reads"):
        wgtorch.export(tmp_path / "model.pt2")


def test_fixing_dynamic_shapes_with_one_tensor_given_twice(matches):
    x, y, size = torch.randn(3), torch.randn(3), {0: torch.export.Dim("size")}
    exported = torch.export.export(Difference(), (x, y), dynamic_shapes=(size, size))
    matches(wgtorch.export(exported, (x, x)), Difference(), x, y)


def test_several_threads_export_at_once(matches):
    modules, x = [nn.Sequential(nn.Linear(3, 3), nn.Mish()) for _ in range(3)], torch.randn(2, 3)
    modules.append(modules[0])
    with ThreadPoolExecutor(len(modules)) as threads:
        programs = list(threads.map(lambda module: wgtorch.export(module, x), modules))
    for program, module in zip(programs, modules, strict=True):
        matches(program, module, x)


def _packed(self, x):
    sequence = rnn.pack_padded_sequence(x, [3, 2], batch_first=True)
    return rnn.pad_packed_sequence(self.memory(sequence)[0])[0]


class DiagonalOfASlice(nn.Module):
    def forward(self, x):
        y = x + 1
        y[0, 1:, 2:].fill_diagonal_(0)
        return y


def _quantized(layer):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))


OPAQUE = {
    "packed LSTM": (lambda: Holder(_packed, memory=nn.LSTM(4, 2)), "packed sequences"),
    "packed GRU": (lambda: Holder(_packed, memory=nn.GRU(4, 2)), "packed sequences"),
    "scripted": (lambda: nn.Sequential(torch.jit.script(nn.Linear(4, 2))), "'0' is TorchScript"),
    "scripted and shared": (
        lambda: nn.Sequential(*[torch.jit.script(nn.Linear(4, 4))] * 2),
        "'0' is TorchScript",
    ),
    "quantized linear": (lambda: _quantized(nn.Linear(4, 2)), "'0' is quantized"),
    "quantized LSTM": (lambda: _quantized(nn.LSTM(4, 2)), "'0' is quantized"),
    "diagonal of a slice": (
        DiagonalOfASlice,
        r"fill_diagonal_.* writes in place to a slice.*\n.*test_objects.py:\d+: y\[0",
    ),
}


@pytest.mark.parametrize("name", OPAQUE)
@pytest.mark.filterwarnings("ignore")  # torch deprecates most of these.
def test_what_torch_cannot_trace_is_refused_with_its_cause(name):
    make, message = OPAQUE[name]
    with pytest.raises(WgtorchError, match=message):
        wgtorch.export(make(), torch.randn(2, 3, 4))


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "keep_float32": ["1"]}])
def test_a_program_shares_no_memory_with_its_module(options):
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).eval()
    program = wgtorch.export(module, torch.randn(1, 4), **options)
    arrays = [entry.data for entry in program.values if getattr(entry, "data", None) is not None]
    assert len(arrays) == 4
    for weight in module.parameters():
        assert not any(np.shares_memory(array, weight.detach().numpy()) for array in arrays)
