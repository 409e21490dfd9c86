"""Edge programs and .pte files, with and without delegates."""

import contextlib
import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wgtorch
from tests.exporter.support import Holder, convnet, operators
from wgtorch import WgtorchError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
exir = pytest.importorskip("executorch.exir")


def edge(module, *inputs, vulkan=None, **options):
    """An edge program. `vulkan` holds the partitioner's options, if it is to be used."""
    level = logging.root.level
    from executorch.backends.vulkan import VulkanPartitioner

    logging.root.setLevel(level)
    partitioners = None if vulkan is None else [VulkanPartitioner(vulkan)]
    exported = torch.export.export(module.eval(), inputs, **options)
    return exir.to_edge_transform_and_lower(exported, partitioner=partitioners)


def written(folder, manager):
    path = folder / "model.pte"
    path.write_bytes(manager.to_executorch().buffer)
    return path


def _mixed(self, x, ids):
    y = self.net(x).cumsum(1) + self.table(ids).sum(1)
    low, high = y.split([2, 3], 1)
    return {"y": low.sigmoid() * 1.0, "rest": (high.argmax(1), high[:, ids[0, :2] % 3].long())}


def mixed():
    module = Holder(_mixed, net=convnet(), table=nn.Embedding(9, 5))
    return module, torch.randn(2, 3, 6, 6), torch.tensor([[1, 8, 0], [4, 4, 2]])


@pytest.fixture(scope="module")
def stitched():
    """A file with portable operators between its delegates."""
    module, *inputs = mixed()
    manager = edge(module, *inputs, vulkan={})
    return module, inputs, manager


@pytest.mark.slow
def test_delegates_and_portable_operators_become_one_chain(matches, stitched, tmp_path):
    module, inputs, manager = stitched
    graph = manager.exported_program().graph
    targets, before = [str(node.target) for node in graph.nodes], str(graph)
    assert targets.count("executorch_call_delegate") >= 2
    assert any("cumsum" in target for target in targets)
    matches(wgtorch.export(manager), module, *inputs)
    assert str(manager.exported_program().graph) == before

    program = matches(wgtorch.export(written(tmp_path, manager)), module, *inputs)
    assert program.output_names == ("y", "rest.0", "rest.1")
    assert "et_vk.conv_with_clamp.default" in operators(program)


def test_programs_without_delegates(matches):
    module, *inputs = mixed()
    module.to(memory_format=torch.channels_last)
    manager = edge(module, *inputs)
    program = matches(wgtorch.export(manager), module, *inputs)
    assert program.chain[0].source.module == "net.0"
    matches(wgtorch.export(manager.exported_program()), module, *inputs)
    matches(wgtorch.export(manager.to_executorch()), module, *inputs)


def _delicate(self, x):
    spread = F.pad(self.layer(x * 1e6), (1, 0), value=-torch.inf).softmax(-1)
    return self.norm(x), spread.cumsum(1)


def delicate():
    """With a variance this small, an epsilon rounded to zero changes the result by a tenth."""
    module = Holder(_delicate, norm=nn.LayerNorm(8, eps=1e-13), layer=nn.Linear(8, 3))
    return module, torch.randn(2, 8) * 5e-7


@pytest.fixture(scope="module")
def delegated():
    module, x = delicate()
    return module, x, edge(module, x, vulkan={}).to_executorch().buffer


def test_doubles_arrive_exactly(matches, delegated, tmp_path):
    module, x, data = delegated
    assert b"aten.native_layer_norm.default" in data
    assert b"aten.constant_pad_nd.default" in data
    (tmp_path / "delegated.pte").write_bytes(data)
    for path in (tmp_path / "delegated.pte", written(tmp_path, edge(module, x))):
        program = matches(wgtorch.export(path), module, x)
        assert {1e-13, -np.inf} <= {getattr(entry, "value", None) for entry in program.values}


@pytest.mark.slow
def test_a_delegate_in_forced_fp16(matches, tmp_path):
    module, x = convnet(), torch.randn(1, 3, 6, 6)
    path = written(tmp_path, edge(module, x, vulkan={"force_fp16": True}))
    matches(wgtorch.export(path, x, precision="fp16"), module, x, tolerance=3e-3)


def test_choice_of_method(matches, tmp_path):
    x = torch.randn(3)
    methods = {"encode": nn.Tanh(), "decode": nn.Sigmoid()}
    manager = exir.to_edge({k: torch.export.export(m, (x,)) for k, m in methods.items()})
    matches(wgtorch.export(manager, method="encode"), methods["encode"], x)
    path = written(tmp_path, manager)
    matches(wgtorch.export(path, method="decode"), methods["decode"], x)
    with pytest.raises(WgtorchError, match=r"model\.pte: there is no method 'forward'.*'encode'"):
        wgtorch.export(path)


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda m, x: x + m.count.add_(1), {}, "state"),
        (lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), {}, "control flow"),
        (lambda m, x: x + 1, {"dynamic_shapes": [({0: torch.export.Dim("n", max=9)},)]}, "dynamic"),
    ],
)
@pytest.mark.slow
def test_what_a_program_cannot_do_is_refused(tmp_path, function, options, message):
    manager = edge(Holder(function, count=torch.zeros(1)), torch.ones(4), **options)
    with pytest.raises(WgtorchError, match=message):
        wgtorch.export(written(tmp_path, manager))


def test_damaged_files_are_named(delegated, tmp_path):
    (module, _, data), path = delegated, tmp_path / "bad.pte"
    weight = module.layer.weight.detach().numpy().tobytes()
    for damaged, message in [
        (b"", "not an ExecuTorch program"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (data.replace(b"ET12", b"ET99"), "unknown ExecuTorch format"),
        (data.replace(b"VK00", b"VK07"), "unknown delegate version"),
        (data[: len(data) // 3], "cut short"),
        (data[: data.index(weight) + 9], "cut short"),
        (data.replace(weight, weight[::-1]), "checksum"),
        (data.replace(b"aten::cumsum", b"aten::cumsun"), r"aten\.cumsun\.out"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(WgtorchError, match=rf"bad\.pte: .*{message}"):
            wgtorch.export(path)
    with pytest.raises(WgtorchError, match=r"absent\.pte: cannot read it"):
        wgtorch.export(tmp_path / "absent.pte")


@pytest.mark.parametrize("trials", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_mutated_file_exports_or_is_refused(delegated, tmp_path, trials):
    generator, path, accepted = random.Random(trials), tmp_path / "fuzz.pte", 0
    sound = delegated[2]
    used = [at for at in range(len(sound)) if any(sound[at // 4 * 4 :][:4])]
    for _ in range(trials):
        data = bytearray(sound)
        for at in generator.sample(used, 2):
            data[at] = generator.choice([0, 1, 2, 127, 255, data[at] ^ 4])
        path.write_bytes(data)
        with contextlib.suppress(WgtorchError):
            wgtorch.export(path)
            accepted += 1
    assert 0 < accepted < trials


@pytest.mark.parametrize("name", ["convnet", "transformer_block", "cpu_fallback_cumsum"])
def test_third_party_files(matches, shared, name):
    arrays = {k: torch.tensor(v) for k, v in np.load(shared / f"executorch/{name}.npz").items()}
    program = wgtorch.export(shared / f"executorch/{name}.pte")
    assert program.input_names == ("input",)
    matches(program, lambda _: arrays["output"], arrays["input"])


@pytest.mark.slow
def test_a_pte_is_verified_against_the_module_that_it_came_from(device, tmp_path):
    module, x = nn.Linear(4, 3), torch.randn(2, 5, 4)
    program = wgtorch.export(written(tmp_path, edge(module, x, vulkan={})))
    assert wgtorch.verify(program, x, module=module, device=device).ok
    assert not wgtorch.verify(program, x, module=nn.Linear(4, 3), device=device).ok
