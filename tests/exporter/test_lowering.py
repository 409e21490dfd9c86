"""What ends up in the program: folding, decomposition, sources and refusals."""

import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wgtorch
from tests.exporter.support import Holder, constants, convnet, operators, stored_elements
from wgtorch import WgtorchError
from wgtorch.exporter.sources.capture import intermediates
from wgtorch.ops import operator
from wgtorch.ops.core.registry import OPERATORS


@pytest.fixture
def registry():
    """Lets a test add and remove operators."""
    before = dict(OPERATORS)
    yield OPERATORS
    OPERATORS.clear()
    OPERATORS.update(before)


def test_batch_norm_and_clamp_join_the_convolution_and_sources_name_the_nodes(exports):
    module, x = convnet(), torch.randn(2, 3, 6, 6)
    program = exports(module, x)
    assert operators(program)[0] == "et_vk.conv_with_clamp.default"
    assert not any("batch_norm" in name for name in operators(program))
    assert [call.source.module for call in program.chain][:: len(program.chain) - 1] == ["0", "5"]
    values = dict(intermediates(module, (x,)))
    torch.testing.assert_close(values[program.chain[0].source.nodes[-1]], module[:3](x))
    torch.testing.assert_close(values[program.chain[-1].source.nodes[-1]], module(x))


def test_fp16_halves_the_weights(matches):
    module, x = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(4, 32)
    program = wgtorch.export(module, x, precision="fp16", calibration=[x, (2 * x,), {"input": -x}])
    assert {data.dtype.name for data in constants(program) if data.ndim == 2} == {"float16"}
    matches(program, module, torch.randn(4, 32), tolerance=3e-3)


def test_work_on_constants_is_done_at_export(exports):
    def forward(self, x):
        angles = torch.arange(x.shape[1]) * self.rate.item()
        return x * angles.cos() + torch.linalg.pinv(self.matrix)[0] + torch.ones_like(x.igamma(x))

    module = Holder(forward, rate=torch.tensor(0.3), matrix=torch.randn(4, 4))
    program = exports(module, torch.randn(2, 4))
    assert operators(program) == ["aten.mul.Tensor", "aten.add.Tensor", "aten.add.Tensor"]


def test_a_broadcast_constant_is_stored_small(exports):
    def forward(self, x):
        mask = torch.ones(16, 16).tril().expand(4, 8, 16, 16).contiguous()
        return x * mask + torch.full_like(x, 3.0)

    assert stored_elements(exports(Holder(forward), torch.randn(4, 8, 16, 16))) == 16 * 16 + 1


def test_a_tied_weight_is_stored_once_however_it_is_viewed(exports):
    def forward(self, ids):
        hidden = self.table(ids)
        return self.head(hidden), hidden @ self.table.weight.t().contiguous()

    module = Holder(forward, table=nn.Embedding(100, 24), head=nn.Linear(24, 100, bias=False))
    module.head.weight = module.table.weight
    assert stored_elements(exports(module, torch.tensor([[3, 99, 0]]))) == 100 * 24


def test_only_the_used_part_of_a_table_is_stored(exports):
    module = Holder(lambda self, x: x + self.positions[: len(x)], positions=torch.randn(500, 8))
    assert stored_elements(exports(module, torch.randn(6, 8))) == 6 * 8


def test_the_program_does_not_share_memory_with_the_module():
    module = nn.Linear(3, 3, bias=False)
    before = module.weight.detach().clone()
    program = wgtorch.export(module, torch.ones(3))
    nn.init.zeros_(module.weight)
    np.testing.assert_array_equal(constants(program)[0], before)


def test_registered_operators_stay_whole_and_others_decompose(exports, registry):
    def forward(x, weight):
        return F.silu(F.scaled_dot_product_attention(x, x, F.linear(x, weight)))

    inputs = torch.randn(1, 2, 3, 4), torch.randn(4, 4)
    whole = [
        "aten.linear.default",
        "aten.scaled_dot_product_attention.default",
        "aten.silu.default",
    ]
    assert operators(exports(forward, *inputs)) == whole
    del registry["aten.linear.default"], registry["aten.silu.default"]
    assert {"aten.mm.default", "aten.sigmoid.default"} <= {*operators(exports(forward, *inputs))}


def test_a_core_operator_without_a_kernel_takes_the_wider_decompositions(exports, registry):
    del registry["aten.leaky_relu.default"]
    module, x = nn.LeakyReLU(0.2), torch.randn(3, 4)
    *helpers, last = exports(module, x).chain
    assert helpers
    assert all(call.source.nodes == () for call in helpers)
    torch.testing.assert_close(dict(intermediates(module, (x,)))[last.source.nodes[-1]], module(x))


def test_a_kernel_that_disagrees_with_torch_about_the_result_is_refused(registry):
    operator("aten.special_airy_ai.default", "Tensor self")(lambda graph, x: x.reshape([-1]))
    with pytest.raises(
        WgtorchError, match=r"gives float32 \[6\], but torch gives float32 \[2, 3\]"
    ):
        wgtorch.export(lambda x: torch.special.airy_ai(x), torch.ones(2, 3))


def test_a_custom_operator_runs_once_it_has_a_kernel(exports, registry):
    @torch.library.custom_op("wgtorch_tests::squash", mutates_args=())
    def squash(x: torch.Tensor, knee: float = 2.0) -> torch.Tensor:
        return x / (knee + x.abs())

    squash.register_fake(lambda x, knee=2.0: torch.empty_like(x))
    module, x = Holder(lambda _, x: squash(x * 3) + squash(x, 0.5)), torch.randn(5, 3)
    with pytest.raises(WgtorchError, match=r"wgtorch_tests\.squash\.default: no kernel"):
        wgtorch.export(module, x)

    @operator("wgtorch_tests.squash.default", "Tensor x, float knee=2.0")
    def lower(graph, x, knee):
        return graph.pointwise("squash", "a / (b + abs(a))", [x, knee])

    assert operators(exports(module, x)).count("wgtorch_tests.squash.default") == 2


class Inverse(nn.Module):
    def forward(self, x):
        return torch.linalg.pinv(x)


class Chooser(nn.Module):
    def forward(self, x):
        return torch.special.airy_ai(x[x > 0])


def test_every_unsupported_operator_is_listed_with_its_module_and_line():
    module = nn.Sequential(Inverse(), nn.ReLU(), nn.Sequential(Inverse(), Chooser()))
    with pytest.raises(WgtorchError) as caught:
        wgtorch.export(module, torch.randn(3, 3))
    message, line = str(caught.value), inspect.getsourcelines(Inverse.forward)[1] + 1
    assert "aten.linalg_pinv." in message
    assert f"in '0', '2.0'\n      at {__file__}:{line}: return torch.linalg.pinv(x)" in message
    assert "data-dependent shape" in message
    assert "aten.special_airy_ai.default: no kernel" in message
    assert "in '2.1'" in message
    assert "relu" not in message


def _assign(x):
    y = x.clone()
    y[:, 1:3] = x[:, :2] * 2
    y[0].add_(1)
    y[y > 1] = -5
    return y


CASES = {
    "dtype casts before a sum": lambda x: (x * 3).sum(1, dtype=torch.int32),
    "dtype casts before a mean": lambda x: (x > 0).mean(dtype=torch.float32),
    "dtype casts before a cumsum": lambda x: (x * 3).cumsum(0, dtype=torch.int64),
    "casts": lambda x: ((x * 4).long(), x.bool(), (x > 0).float(), x.double()),
    "a table computed in float64": lambda x: (
        x + (torch.arange(4).double() * 98765.4321).sin().float()
    ),
    "assignment in place": _assign,
    "constant mask": lambda x: x[:, torch.tensor([True, False, True, True])] * 2,
    "strides of a transposed tensor": lambda x: (x.t() * 2).as_strided((2, 3), (1, 5), 2),
    "strides past a slice": lambda x: (x + 1)[1:, ::2].as_strided((3, 2), (2, 3)),
    "pooling in channels-last": lambda x: F.adaptive_avg_pool2d(
        x.view(1, 2, 2, 4).permute(0, 3, 1, 2), 1
    ),
    "inputs, constants and repeats as outputs": lambda x: (x, torch.ones(2), x + 1, x + 1),
    "empty results": lambda x: torch.cat([x[:0], x, torch.tensor([])]),
    "no-grad and autocast blocks": torch.autocast("cpu", enabled=False)(torch.no_grad()(torch.cos)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(exports, name):
    exports(CASES[name], torch.randn(4, 4))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"bidirectional": True, "batch_first": True}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"bias": False, "nonlinearity": "relu"}),
    ],
)
def test_a_recurrent_layer_is_one_call(exports, kind, options):
    module = kind(5, 6, num_layers=2, **options).eval()
    program = exports(module, torch.randn(4, 3, 5))
    assert [call.name for call in program.chain].count("wgtorch.recurrent.default") == 2
    assert stored_elements(program) < 1.2 * sum(p.numel() for p in module.parameters())


def test_a_projecting_lstm_is_unrolled(exports):
    program = exports(nn.LSTM(5, 6, proj_size=4).eval(), torch.randn(3, 1, 5))
    assert "wgtorch.recurrent.default" not in {call.name for call in program.chain}


def test_torch_transformer_layers(exports):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    module = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()
    exports(module, torch.randn(2, 3, 8), src_key_padding_mask=padding)


def test_a_result_that_torch_decomposes_wrongly_is_refused():
    def logsumexp(x):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[1]

    with pytest.raises(WgtorchError, match="second result"):
        wgtorch.export(logsumexp, torch.randn(1, 2, 3, 8))
