import numpy as np
import pytest
import torch
import torch.nn.functional as F

from wgtorch.errors import WgtorchError
from wgtorch.reference.evaluation import evaluate

rng = np.random.default_rng(0)
X = rng.standard_normal((1, 2, 5, 6)).astype("float32")
W = rng.standard_normal((3, 2, 3, 3)).astype("float16")
I = np.array([[2, 0, 1]], "int32")  # noqa: E741
x, w = torch.from_numpy(X).double(), torch.from_numpy(W).double()
CONVOLUTION = [X, W, None, [2], [1], [1], False, [0], 1]

CASES = {
    "alpha left out": ("aten.sub.Tensor", [X, X * 2], None, -x),
    "alpha null": ("aten.add.Tensor", [X, 2, None], None, x + 2),
    "one-item lists, mixed dtypes": (
        "et_vk.conv_with_clamp.default",
        [*CONVOLUTION, 0, 1.7976931348623157e308],
        "float16",
        F.conv2d(x, w, None, 2, 1).relu(),
    ),
    "no clamp bounds": (
        "et_vk.conv_with_clamp.default",
        [*CONVOLUTION, None, None],
        None,
        F.conv2d(x, w, None, 2, 1),
    ),
    "whole scales": (
        "aten.upsample_nearest2d.vec",
        [X, None, [2]],
        None,
        F.interpolate(x, scale_factor=2),
    ),
    "declared cast": ("aten._to_copy.default", [X, *[None] * 6], "int32", x.int()),
    "edge cast": ("dim_order_ops._to_dim_order_copy.default", [X, None], "bool", x.bool()),
    "a float cast is only storage": ("aten._to_copy.default", [X], "float16", x),
    "whole float operand": ("aten.mul.Tensor", [I, 2], "float32", torch.tensor(I * 2.0)),
    "narrow indices": ("aten.gather.default", [X[0, 0], 1, I], None, x[0, 0, :1, [2, 0, 1]]),
    "null among indices": ("aten.index.Tensor", [X[0, 0], [None, I[0]]], None, x[0, 0][:, I[0]]),
    "scalars are float32": (
        "aten.eq.Scalar",
        [np.float32([0.1]), 0.1],
        "bool",
        torch.tensor([True]),
    ),
    "strides count row-major elements": (
        "aten.as_strided.default",
        [X[0, 0].T, [2], [1], 1],
        None,
        x[0, 0, 1:3, 0],
    ),
    "factory": (
        "aten.arange.start_step",
        [0, 3, 1, None, None, None, False],
        "int32",
        torch.arange(3).int(),
    ),
    "reduction to a scalar": ("aten.mean.dim", [X, None, False, None], "float32", x.mean()),
    "rms norm": (
        "et_vk.rms_norm.default",
        [X, X[0, 0, 0], 0.5],
        None,
        x * x[0, 0, 0] / (x.square().mean(-1, keepdim=True) + 0.5).sqrt(),
    ),
}


@pytest.mark.parametrize(("name", "arguments", "dtype", "expected"), CASES.values(), ids=CASES)
def test_the_conventions_of_the_format(name, arguments, dtype, expected):
    (result,) = evaluate(name, arguments, dtype)
    torch.testing.assert_close(torch.from_numpy(result), expected, rtol=1e-12, atol=1e-12)


def test_single_precision_and_several_results():
    values, indices = evaluate("aten.topk.default", [W, 2], precise=False)
    assert (values.dtype, indices.dtype) == (np.float32, np.int64)


def test_an_operator_that_torch_lacks_is_named():
    with pytest.raises(WgtorchError, match=r"mine\.swirl\.default"):
        evaluate("mine.swirl.default", [X])
