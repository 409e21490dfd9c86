"""Our own decompositions, where OpInfo's float32 samples do not reach."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import wgtorch
from tests.exporter.support import Holder


def bags():
    def forward(self, ids, offsets, weights):
        flat = ids.flatten()
        return (
            self.mean(ids),
            self.most(flat, offsets),
            self.total(flat, offsets, weights.flatten()),
        )

    torch.manual_seed(0)
    return Holder(
        forward,
        mean=nn.EmbeddingBag(9, 4, padding_idx=0),
        most=nn.EmbeddingBag(9, 4, mode="max", padding_idx=-1),
        total=nn.EmbeddingBag(9, 4, mode="sum"),
    )


def bagged(rows, offsets):
    return torch.randint(0, 9, (rows, 5)), torch.tensor(offsets), torch.randn(rows, 5)


def test_embedding_bags(device):
    module = bags()
    with wgtorch.Runner(wgtorch.export(module, bagged(3, [0, 2, 9, 11])), device) as runner:
        inputs = bagged(3, [0, 0, 7, 15])
        inputs[0][1] = 0
        torch.testing.assert_close(runner(*inputs), module(*inputs))
        for offsets in ([1, 2, 3, 4], [-1, 2, 3, 4], [0, 5, 2, 9], [0, 2, 3, 16]):
            with pytest.raises(wgtorch.WgtorchError, match="out of range"):
                runner(*bagged(3, offsets))


def test_the_last_offset_of_a_mean_must_be_the_end(device):
    module, ids = nn.EmbeddingBag(9, 4, include_last_offset=True), torch.arange(8)
    offsets = torch.tensor([0, 3, 8])
    with wgtorch.Runner(wgtorch.export(module, (ids, offsets)), device) as runner:
        torch.testing.assert_close(runner(ids, offsets), module(ids, offsets))
        with pytest.raises(wgtorch.WgtorchError, match="out of range"):
            runner(ids, torch.tensor([0, 3, 6]))


@pytest.mark.slow
def test_bags_vary_in_number_and_size(device):
    module, rows, count = bags(), {0: Dim("rows", min=1, max=40)}, {0: Dim("bags", min=1, max=9)}
    program = wgtorch.export(module, bagged(3, [0, 2, 3, 4]), dynamic_shapes=((rows, count, rows),))
    with wgtorch.Runner(program, device) as runner:
        for inputs in (bagged(40, [0, 3, 3, 90, 199]), bagged(1, [0]), bagged(7, [0, 11])):
            torch.testing.assert_close(runner(*inputs), module(*inputs))


@pytest.mark.slow
def test_integer_products_are_exact_or_fault(device):
    def products(a, b):
        bytes_a, bytes_b = a.to(torch.int8), b.to(torch.int8)
        stacked = torch.einsum("bik,bkj->bij", a.view(2, 9, 8), b.expand(2, 8, 8))
        layer = nn.functional.linear(a, b, b[0])
        return a @ b, a @ b[0], stacked, layer, bytes_a @ bytes_b, torch._int_mm(bytes_a, bytes_b)

    torch.manual_seed(0)
    a, b = torch.randint(-9000, 9000, (18, 8)), torch.randint(-9000, 9000, (8, 8))
    with wgtorch.Runner(wgtorch.export(products, (a, b)), device) as runner:
        torch.testing.assert_close(runner(a, b), products(a, b), rtol=0, atol=0)
        with pytest.raises(wgtorch.WgtorchError, match="32 bits"):
            runner(a * 1000, b)


@pytest.mark.slow
def test_repeats_must_add_up_to_the_output_size(device):
    def repeated(x, repeats):
        return x.repeat_interleave(repeats, output_size=6)

    x = torch.randn(3)
    with wgtorch.Runner(wgtorch.export(repeated, (x, torch.tensor([1, 2, 3]))), device) as runner:
        assert runner(x, torch.tensor([4, 0, 2])).equal(x[[0, 0, 0, 0, 2, 2]])
        with pytest.raises(wgtorch.WgtorchError, match="out of range"):
            runner(x, torch.tensor([4, 1, 2]))


def poses(x):
    covariance = x @ x.mT + torch.eye(4)
    return x.inverse(), x.det(), torch.linalg.cholesky(covariance), covariance.lgamma()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_bags_and_matrices_verify(device, precision):
    options = {"device": device, "precision": precision}
    wgtorch.assert_verifies(bags(), bagged(3, [0, 2, 9, 11]), **options)
    wgtorch.assert_verifies(poses, (torch.randn(5, 4, 4) + 3 * torch.eye(4),), **options)


@pytest.mark.slow
def test_a_matrix_with_no_inverse_gives_no_finite_one(device):
    x = torch.eye(4).repeat(3, 1, 1)
    program = wgtorch.export(poses, (x,), dynamic_shapes=({0: Dim("batch", min=1, max=9)},))
    with wgtorch.Runner(program, device) as runner:
        inverse, determinant, *_ = runner(torch.stack([2 * x[0], torch.ones(4, 4)]))
    assert inverse[0].equal(x[0] / 2)
    assert not inverse[1].isfinite().any()
    assert determinant.tolist() == [16, 0]


@pytest.mark.slow
def test_a_large_matrix_is_refused_by_its_size():
    with pytest.raises(wgtorch.WgtorchError, match="at most 32 by 32"):
        wgtorch.export(lambda x: x.inverse(), (torch.eye(33),))
