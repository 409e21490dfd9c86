"""What verify.js must see that a norm over a whole tensor does not, and what it must not claim."""

import numpy as np
import pytest
import torch

import wgtorch
from tests.web import programs
from wgtorch import Builder

VERIFY = """async (url) => {
    const model = await (await import(`${url}wgtorch.js`)).load();
    return (await import(`${url}verify.js`)).verify(model);
}"""


def affine(scale, shift):
    b = Builder()
    scaled = b.call("aten.mul.Tensor", b.input("x", shift.shape), scale)
    return b.build([b.call("aten.add.Tensor", scaled, b.constant(shift))])


def first_at(value, size, dtype):
    return np.pad(np.array([value], dtype), (0, size - 1))


@pytest.fixture
def report(page, site, tmp_path):
    def verify(program, references):
        url = site.publish(f"{tmp_path.name}-{id(program)}", program, references=[references])
        return page.evaluate(VERIFY, url)

    return verify


def test_a_mask_hides_no_temperature(report):
    mask = first_at(-1e9, 100, "float32")
    right, wrong = affine(2.0, mask), affine(2.001, mask)
    references = wgtorch.record_references(right)
    assert report(right, references)["ok"]
    assert report(wrong, references)["firstFailure"]["error"] == pytest.approx(5e-4, rel=0.01)


def test_one_wrong_element(report):
    right, wrong = (affine(2.0, first_at(value, 2**18, "float32")) for value in (0, 4e-3))
    references = wgtorch.record_references(right)
    assert report(right, references)["ok"]
    assert report(wrong, references)["firstFailure"]["element"] == 0


def test_nan_on_both_sides_is_not_a_match(page, site):
    program = affine(2.0, np.zeros(4, "float32"))
    references = wgtorch.record_references(program, [np.full(4, np.nan, "float32")])
    page.goto(site.publish("blank", program, references=[references]))
    page.click("#verify")
    assert page.wait_for_selector("#verdict").text_content().startswith("Nothing was compared")


def test_a_norm_is_no_near_tie(report):
    torch.manual_seed(0)
    norms = torch.nn.Sequential(torch.nn.InstanceNorm2d(4), torch.nn.GroupNorm(2, 4))
    program = wgtorch.export(norms, torch.randn(1, 4, 5, 5))
    found = report(program, wgtorch.record_references(program))
    assert (found["ok"], found["unjudged"]) == (True, 0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_shapes_that_vary_are_checked_at_the_references_size(report, dtype):
    right, wrong = programs.rows(dtype), programs.rows(dtype, scale=2.1)
    references = wgtorch.record_references(right, sizes={"batch": 3, "length": 37})
    found = report(right, references)
    assert found["ok"]
    assert {tuple(check["shape"]) for check in found["checks"]} == {(3, 37), (3,)}
    assert report(wrong, references)["firstFailure"]["dispatch"] == 0


def test_inputs_of_length_zero(report):
    program = programs.growing()
    found = report(program, wgtorch.record_references(program, sizes={"steps": 1, "pairs": 3}))
    assert found["ok"]
    assert found["checks"][-1]["shape"] == [6]
