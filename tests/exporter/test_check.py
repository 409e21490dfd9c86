"""Export's check against the module: what it refuses, and what it must let through."""

import functools
import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wgtorch
from tests.exporter.support import Holder
from tests.marks import sweep
from wgtorch import WgtorchError
from wgtorch.exporter.rewrite import decomposition
from wgtorch.exporter.trace import products

traced = torch.compiler.is_compiling


def either(when_traced, otherwise):
    return lambda *inputs: (when_traced if traced() else otherwise)(*inputs)


def nested(function):
    """`function(x)` as the module '1.0', between layers that are right."""
    inner = nn.Sequential(Holder(lambda _, x: function(x)), nn.Tanh())
    return nn.Sequential(nn.Linear(6, 6), inner)


def _rebinds_data(x):
    y = x + 1
    y.data = y.data.sign()
    return y * 2


def _refills(make, x):
    picks, total = np.zeros(6, "float32"), 0
    for position in range(3):
        picks[position] = 1
        total = total + x * make(picks)
    return total


def _writes(write, x):
    y = x + 1
    write(y)
    return y


def writing(write):
    return functools.partial(_writes, write)


NOISE, CALLS = np.random.default_rng(0), itertools.count()

WRONG = {
    ".data": (_rebinds_data, r"\.data.*test_check.py:\d+: y\.data = "),
    "from_numpy": (functools.partial(_refills, torch.from_numpy), "numpy array changes"),
    "as_tensor": (functools.partial(_refills, torch.as_tensor), "numpy array changes"),
    "broadcast_to": (
        writing(lambda y: y[:, :1].broadcast_to(4, 6).zero_()),
        "through broadcast_to",
    ),
    "unfold": (writing(lambda y: y.unfold(1, 2, 3).mul_(2)), "mul_ writes in place through unfold"),
    "expand": (writing(lambda y: y[:1].expand(4, 6).fill_(2.0)), "through expand"),
    "another path": (either(torch.clone, torch.tril), "another path"),
    "a type test": (lambda x: x * (1 + (type(x) is torch.Tensor)), "another path"),
    "a global generator": (lambda x: x + NOISE.random(), "random numbers"),
    "a global counter": (lambda x: x / (1 + next(CALLS)), "state outside the module"),
}


@pytest.mark.parametrize("name", sweep(WRONG, ".data", "from_numpy", "unfold", "another path"))
def test_a_difference_is_refused_with_its_module_and_cause(name):
    function, cause = WRONG[name]
    message = rf"differs from the module(?s:.*)is module '1\.0'\.\n.*{cause}(?s:.*)check=False"
    with pytest.raises(WgtorchError, match=message):
        wgtorch.export(nested(function), torch.randn(4, 6))


def test_an_assignment_to_data_that_no_trial_reaches_is_refused():
    def function(x):
        y = x + 1
        y.data = y.data.clamp(max=1000)
        return y * 2

    with pytest.raises(WgtorchError, match=r"\.data, which the program ignores.*clamp"):
        wgtorch.export(function, torch.randn(4))
    with pytest.warns(UserWarning, match=r"\.data, which the program ignores"):
        wgtorch.export(function, torch.randn(4), check=False)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_assignment_to_data_that_changes_no_weight_has_no_effect(exports):
    def forward(self, ids):
        self.table.weight.data = self.table.weight.data.clamp(max=9)
        return self.table(ids)

    module, ids = Holder(forward, table=nn.Embedding(5, 2)), torch.tensor([0, 1])
    exports(module, ids)
    module.table.weight.data[4] = 10  # No trial reads this row.
    with pytest.raises(WgtorchError, match=r"\.data, which the program ignores"):
        wgtorch.export(module, ids)


@pytest.mark.slow
def test_a_fault_between_two_children_is_their_callers():
    def forward(self, x):
        return self.second(_rebinds_data(self.first(x)))

    block = Holder(forward, first=nn.Linear(6, 6), second=nn.Linear(6, 3))
    with pytest.raises(WgtorchError, match="first to differ is module '0'"):
        wgtorch.export(nn.Sequential(block), torch.randn(4, 6))


@pytest.mark.slow
def test_a_wrong_decomposition_is_named(monkeypatch):
    wrong = {torch.ops.aten._weight_norm_interface.default: lambda rule, v, g, dim=0: (v * g, g)}
    monkeypatch.setattr(decomposition, "_REPAIRS", wrong)
    module = nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))
    with pytest.raises(WgtorchError, match=r"decomposes an operator wrongly.*\n.*_weight_norm"):
        wgtorch.export(module, torch.randn(4, 6))


def test_an_exported_program_is_checked_against_its_own_graph():
    exported = torch.export.export(nested(WRONG["unfold"][0]), (torch.randn(4, 6),))
    with pytest.raises(WgtorchError, match=r"through unfold.*module '1\.0'"):
        wgtorch.export(exported)


def _masked(keep, fill, x):
    return x + fill * (torch.arange(x.shape[-1]) >= keep)


def _one_element(x):
    return x + 0.003 * (torch.arange(x.numel()) == 77).view(x.shape)


def _attend(x, mask):
    return (x @ x.t() + (1.0 - mask.float()) * torch.finfo(torch.float32).min).softmax(-1)


SUBTLE = {
    "beside one masked value": (
        either(lambda x: _masked(49, -1e9, x), lambda x: _masked(49, -1e9, x * 1.01)),
        lambda: torch.randn(2, 50),
    ),
    "among masked values": (
        either(lambda x: _masked(2, -1e4, x), lambda x: _masked(2, -1e4, x * 1.01)),
        lambda: torch.randn(2, 50),
    ),
    "one element of many": (either(torch.clone, _one_element), lambda: torch.randn(200, 200)),
    "NaN on one side": (either(lambda x: x.abs().sqrt(), torch.sqrt), lambda: torch.randn(9)),
    "hidden by zeros": (either(torch.clone, torch.tril), lambda: torch.zeros(3, 3)),
    "hidden by positive examples": (either(torch.clone, torch.relu), lambda: torch.rand(9)),
    "hidden by a mask of ones": (
        either(lambda x, mask: _attend(x, torch.ones_like(mask)), _attend),
        lambda: (torch.randn(8, 2), torch.ones(8, dtype=torch.int64)),
    ),
    "an index": (either(torch.argmax, torch.argmin), lambda: torch.randn(9)),
    "in bfloat16": (either(torch.clone, lambda x: x * 1.1), lambda: torch.randn(9).bfloat16()),
    "a shape": (either(torch.clone, torch.flatten), lambda: torch.randn(1, 3)),
    "an extra output": (either(torch.clone, lambda x: (x, x)), lambda: torch.randn(3)),
}


@pytest.mark.parametrize("name", sweep(SUBTLE, "beside one masked value", "hidden by zeros"))
def test_a_subtle_difference_is_refused(name):
    function, inputs = SUBTLE[name]
    with pytest.raises(WgtorchError, match="differs from the module"):
        wgtorch.export(function, inputs())


def _thirds(x):
    """`x`, but for rounding."""
    return x / 3 + x / 3 + x / 3


def rounded(function):
    return either(lambda x: function(_thirds(x)), function)


def _layers():
    return nn.Sequential(nn.Linear(32, 64), nn.GroupNorm(1, 64), nn.Mish(), nn.Linear(64, 32))


def _autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return self.layers(x).float()


def _chooses(self, x):
    choice = self.layers(x).argmax(-1)
    return choice, self.table(choice)


def _positive_only(x):
    if not traced() and (x < 0).any():
        raise ValueError("negative")
    return x.sqrt()


def _last_of_equals(x):
    return x.shape[-1] - 1 - x.flip(-1).topk(3).indices


RIGHT = {
    "cancellation": lambda: (rounded(lambda x: (x - x.mean()) * 1e3), torch.randn(99) + 1e4),
    "near ties": lambda: (
        rounded(lambda x: (x.argmax(1), x.topk(2).indices.float())),
        1.7 + torch.randint(3, (200, 4)) * 2.0**-23,
    ),
    "a threshold": lambda: (rounded(lambda x: (x * 10).floor()), torch.arange(200) / 10),
    "exact ties": lambda: (either(lambda x: x.topk(3).indices, _last_of_equals), torch.zeros(4, 9)),
    "bfloat16": lambda: (
        Holder(_chooses, layers=_layers(), table=nn.Embedding(32, 4)).bfloat16(),
        torch.randn(300, 32).bfloat16(),
    ),
    "float16": lambda: (_layers().half(), torch.randn(50, 32).half()),
    "overflow in float16": lambda: (lambda x: x / (x * x).sum(), torch.randn(99).half() * 200),
    "autocast": lambda: (Holder(_autocast, layers=_layers()), torch.randn(50, 32)),
    "NaN and infinity": lambda: (lambda x: (x.log(), x / 0, x * torch.nan), torch.randn(9)),
    "indices": lambda: (
        lambda x, at, share: (x[at], x[(share * 3).long()]),
        (torch.randn(3), torch.tensor([2, 0, -3]), torch.rand(20)),
    ),
    "a module that checks its input": lambda: (_positive_only, torch.rand(9)),
    "forms that agree in their domain": lambda: (
        either(lambda x: (x * x).log() / 2, torch.log),
        torch.rand(9) + 2,
    ),
    "uninitialised memory": lambda: (lambda x: (x + 1, x.new_empty(999)), torch.randn(3)),
    "a call with an effect": lambda: (lambda x: x @ torch.eye(3).inverse(), torch.randn(3)),
    "an unused draw": lambda: (lambda x: (torch.rand(()), x + 1)[1], torch.randn(3)),
}


@pytest.mark.parametrize(
    "name", sweep(RIGHT, "cancellation", "near ties", "bfloat16", "a call with an effect")
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_no_false_alarm(name):
    model, inputs = RIGHT[name]()
    state = torch.get_rng_state()
    assert wgtorch.export(model, inputs).output_ids
    assert torch.equal(torch.get_rng_state(), state)


def test_autocast_around_export_does_not_round_constants(matches):
    module, x = Holder(lambda m, x: x @ (m.w @ m.w), w=torch.randn(9, 9)), torch.randn(9, 9)
    with torch.autocast("cpu", torch.bfloat16):
        program = wgtorch.export(module, x)
    matches(program, module, x)


@pytest.mark.slow
def test_the_check_can_be_turned_off_and_verify_does_its_own(matches, device):
    module, x = nested(either(torch.clone, torch.tril)), torch.randn(4, 6)
    program = wgtorch.export(module, x, check=False)
    matches(program, nn.Sequential(module[0], nn.Tanh()), x)
    assert not wgtorch.verify(program, x, module=module, device=device).ok


def test_a_module_that_does_not_run_is_exported_with_a_warning(matches):
    module = nn.Embedding(3, 2)
    with pytest.warns(UserWarning, match="not checked.*does not run.*IndexError"):
        program = wgtorch.export(module, torch.tensor([7, 9]))
    matches(program, module, torch.tensor([2, 0]))


def test_a_module_that_takes_only_its_example_is_exported_with_a_warning():
    def picky(x):
        if not traced() and x.tolist() != [1, 2, 4]:
            raise ValueError("unknown input")
        return x + 1

    with pytest.warns(UserWarning, match="only on the example inputs"):
        wgtorch.export(picky, torch.tensor([1.0, 2, 4]))


def _weight_norm_of_a_vector():
    module = nn.utils.parametrizations.weight_norm(nn.LayerNorm(6))
    module.load_state_dict({k: torch.randn_like(v) for k, v in module.state_dict().items()})
    return module, torch.randn(4, 6)


def _grid(size, corners):
    theta = torch.randn(2, len(size) - 2, len(size) - 1)
    return lambda theta: F.affine_grid(theta, size, align_corners=corners), theta


REPAIRED = {
    "torch.tensor of an array": lambda: (functools.partial(_refills, torch.tensor), torch.randn(6)),
    "weight_norm of a vector": _weight_norm_of_a_vector,
    "a grid one pixel wide": lambda: _grid((2, 3, 4, 1), False),
    "a grid one voxel high": lambda: _grid((2, 3, 2, 1, 3), True),
}


@pytest.mark.parametrize("name", REPAIRED)
def test_what_torch_alone_gets_wrong_matches(matches, name):
    module, x = REPAIRED[name]()
    with warnings.catch_warnings(action="ignore"):  # torch's, about grids of unit size.
        matches(wgtorch.export(module, x), module, torch.randn_like(x))


@pytest.mark.slow
def test_umt5_matches_or_is_refused_at_its_attention(matches):
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    module = transformers.UMT5Model(transformers.UMT5Config(**sizes, vocab_size=30)).eval()
    ids = {name: torch.randint(30, (1, 6)) for name in ("input_ids", "decoder_input_ids")}
    unchecked = wgtorch.export(module, kwargs={**ids, "use_cache": False}, check=False)
    try:
        matches(unchecked, module, **ids, use_cache=False)
    except AssertionError:
        with pytest.raises(WgtorchError, match=r"'decoder\.block\.0\.layer\.0\.SelfAttention'"):
            wgtorch.export(module, kwargs={**ids, "use_cache": False})
    else:  # Some versions of transformers trace it rightly.
        assert wgtorch.export(module, kwargs={**ids, "use_cache": False}).output_ids


def test_large_products_are_computed_once_for_each_set_of_inputs(monkeypatch):
    def attend(x):
        return F.linear(F.scaled_dot_product_attention(x, x, x).relu_(), weight=weight).relu_()

    def evaluate(node, value_of, usual=products.evaluate):
        computed.append(str(node.target))
        return usual(node, value_of)

    computed, weight = [], torch.randn(4, 4)
    monkeypatch.setattr(products, "evaluate", evaluate)
    wgtorch.export(attend, torch.randn(1, 1, products.FEWEST_ROWS, 4))
    assert computed == ["aten.relu.default"] * 4


@pytest.mark.parametrize(
    "options", [{"scale": 2.0}, {"is_causal": True}, {"attn_mask": torch.eye(512) > 0}]
)
def test_a_large_product_that_is_traced_otherwise_is_refused(options):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, **(options if traced() else {}))

    with pytest.raises(WgtorchError, match="differs from the module"):
        wgtorch.export(attend, torch.randn(1, 1, 512, 4))
