"""What each node of an XNNPACK graph computes, in torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.utils import xnnpack_constants as flags
from torch import Tensor

from wgtorch.errors import require
from wgtorch.exporter.sources.executorch.quantized import transposed_filters

_CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True, eq=False)
class Held:
    """It stands for `tensor.permute(axes)`.

    XNNPACK's images have their channels last, and torch's first. Permuting only when a node needs
    it lets the graph's own transposes cancel, so the program is the one that the module gives.
    """

    tensor: Tensor
    axes: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> Held:
        return Held(tensor, tuple(range(tensor.dim())))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape[axis] for axis in self.axes)

    def plain(self) -> Tensor:
        return self.lying_as(range(len(self.axes)))

    def lying_as(self, axes: Sequence[int]) -> Tensor:
        """The tensor that would stand for the same with other axes, or broadcast to more."""
        if len(axes) > len(self.axes):
            wide = self.plain().reshape(*[1] * (len(axes) - len(self.axes)), *self.shape)
            return Held.of(wide).lying_as(axes)
        order = [self.axes[axes.index(axis)] for axis in range(len(axes))]
        return self.tensor if order == sorted(order) else self.tensor.permute(order)


Node = Callable[..., Held]
"""It takes the file's record, the result's shape, and then the operands."""


def run(node: Any, operands: Sequence[Held], shape: Sequence[int]) -> Held:
    known = _FLAGS.get(node.kind, 0) | flags.XNN_FLAG_KEEP_DIMS
    require(not node.flags & ~known, f"it has the flags {node.flags:#x}, which are not supported")
    function: Node = NODES[node.kind]
    return function(node, shape, *operands)


def _pointwise(function: Callable[..., Tensor], *fields: str) -> Node:
    def apply(node: Any, shape: Any, *operands: Held) -> Held:
        axes = max(operands, key=lambda each: (len(each.axes), each.tensor.numel())).axes
        tensors = (each.lying_as(axes) for each in operands)
        return Held(function(*tensors, *(getattr(node, field) for field in fields)), axes)

    return apply


def _plain(function: Callable[..., Tensor]) -> Node:
    return lambda node, shape, *operands: Held.of(
        function(node, shape, *(each.plain() for each in operands))
    )


def _image(function: Callable[..., Tensor]) -> Node:
    """The function sees images and filters with their channels first."""

    def apply(node: Any, shape: Any, *operands: Held) -> Held:
        tensors = (x.lying_as(_CHANNELS_LAST) if len(x.axes) == 4 else x.plain() for x in operands)
        return Held(function(node, *tensors), _CHANNELS_LAST)

    return apply


def _sides(node: Any, name: str) -> tuple[int, int]:
    return getattr(node, f"{name}_height"), getattr(node, f"{name}_width")


def _even_padding(node: Any) -> tuple[int, int] | None:
    before = node.padding_top, node.padding_left
    return before if before == (node.padding_bottom, node.padding_right) else None


def _padded(node: Any, x: Tensor, value: float) -> tuple[Tensor, tuple[int, int]]:
    """The image, and the padding that is left for torch's operator to add on both sides."""
    if even := _even_padding(node):
        return x, even
    sides = node.padding_left, node.padding_right, node.padding_top, node.padding_bottom
    return F.pad(x, sides, value=value), (0, 0)


def _convolution(node: Any, x: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    stride, dilation = _sides(node, "subsampling"), _sides(node, "dilation")
    if node.kind == "XNNConvTranspose2d":
        require(even := _even_padding(node), "its padding differs from side to side")
        filters, extra = transposed_filters(filters, node.groups), _sides(node, "adjustment")
        return F.conv_transpose2d(x, filters, bias, stride, even or 0, extra, node.groups, dilation)
    filters = filters.transpose(0, 1) if node.kind == "XNNDepthwiseConv2d" else filters
    x, padding = _padded(node, x, 0.0)
    return F.conv2d(x, filters, bias, stride, padding, dilation, node.groups)


def _max_pool(node: Any, x: Tensor) -> Tensor:
    x, padding = _padded(node, x, -torch.inf)
    window, stride = _sides(node, "pooling"), _sides(node, "stride")
    return F.max_pool2d(x, window, stride, padding, _sides(node, "dilation"))


def _average_pool(node: Any, x: Tensor) -> Tensor:
    require(even := _even_padding(node), "its padding differs from side to side")
    window, stride = _sides(node, "pooling"), _sides(node, "stride")
    return F.avg_pool2d(x, window, stride, even or 0, count_include_pad=False)


def _resize(node: Any, x: Tensor) -> Tensor:
    corners = bool(node.flags & flags.XNN_FLAG_ALIGN_CORNERS)
    resized: Tensor = F.interpolate(x, _sides(node, "new"), mode="bilinear", align_corners=corners)
    return resized


def _linear(node: Any, shape: Any, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, matrix.T if node.flags & flags.XNN_FLAG_TRANSPOSE_WEIGHTS else matrix, bias)


def _concatenate(node: Any, shape: Any, *operands: Held) -> Held:
    axes = operands[0].axes
    return Held(torch.cat([each.lying_as(axes) for each in operands], axes[node.axis]), axes)


def _pad(node: Any, shape: Any, x: Held) -> Held:
    inner_first = (x.axes.index(axis) for axis in reversed(range(len(x.axes))))
    sides = [n for axis in inner_first for n in (node.pre_paddings[axis], node.post_paddings[axis])]
    return Held(F.pad(x.tensor, sides, value=node.padding_value), x.axes)


def _slice(node: Any, shape: Sequence[int], x: Held) -> Held:
    tensor = x.tensor
    for axis, start, length in zip(x.axes, node.offsets, shape, strict=True):
        tensor = tensor.narrow(axis, start, length)
    return Held(tensor, x.axes)


_POINTWISE: dict[str, Callable[..., Tensor]] = {
    "XNNAbs": torch.abs,
    "XNNAdd": torch.add,
    "XNNCeiling": torch.ceil,
    "XNNCos": torch.cos,
    "XNNDiv": torch.div,
    "XNNExp": torch.exp,
    "XNNFloor": torch.floor,
    "XNNGelu": F.gelu,
    "XNNHardswish": F.hardswish,
    "XNNLog": torch.log,
    "XNNMaximum": torch.maximum,
    "XNNMinimum": torch.minimum,
    "XNNMultiply": torch.mul,
    "XNNNegate": torch.neg,
    "XNNPReLU": lambda x, slopes: torch.where(x > 0, x, x * slopes),
    "XNNReciprocalSquareRoot": torch.rsqrt,
    "XNNSigmoid": torch.sigmoid,
    "XNNSin": torch.sin,
    "XNNSquare": torch.square,
    "XNNSquareRoot": torch.sqrt,
    "XNNSubtract": torch.sub,
    "XNNTanh": torch.tanh,
    # All that these do is in the bounds and the type of their result.
    **dict.fromkeys(["XNNClamp", "XNNConvert", "XNNCopy"], lambda x: x),
}
OPERANDS = {f"XNNConcatenate{count}": count for count in range(2, 6)}
"""For records that have room for more."""
NODES: dict[str, Any] = {
    **{name: _pointwise(function) for name, function in _POINTWISE.items()},
    **dict.fromkeys(OPERANDS, _concatenate),
    **dict.fromkeys(
        ["XNNConv2d", "XNNDepthwiseConv2d", "XNNConvTranspose2d"], _image(_convolution)
    ),
    "XNNELU": _pointwise(F.elu, "alpha"),
    "XNNLeakyReLU": _pointwise(F.leaky_relu, "negative_slope"),
    "XNNMaxPooling2d": _image(_max_pool),
    "XNNAvgPooling2d": _image(_average_pool),
    "XNNGlobalAvgPooling2d": _image(lambda node, x: x.mean((2, 3), keepdim=True)),
    "XNNStaticResizeBilinear2D": _image(_resize),
    "XNNFullyConnected": _plain(_linear),
    "XNNBatchMatrixMultiply": _plain(lambda node, shape, a, b: a @ b),
    "XNNSoftmax": _plain(lambda node, shape, x: x.softmax(-1)),
    "XNNStaticReshape": _plain(lambda node, shape, x: x.reshape(shape)),
    "XNNStaticTranspose": lambda node, shape, x: Held(
        x.tensor, tuple(x.axes[n] for n in node.perm)
    ),
    "XNNStaticConstantPad": _pad,
    "XNNStaticSlice": _slice,
}
MOVES = {
    *OPERANDS,
    *("XNNCopy", "XNNMaxPooling2d", "XNNStaticReshape", "XNNStaticSlice", "XNNStaticTranspose"),
}
"""They only pick elements, so levels stay levels."""
_FLAGS = {
    "XNNFullyConnected": flags.XNN_FLAG_TRANSPOSE_WEIGHTS,
    "XNNStaticResizeBilinear2D": flags.XNN_FLAG_ALIGN_CORNERS,
}
