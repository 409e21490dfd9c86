"""Convolution in one to three dimensions. Results are channels-last in memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.ops import gemm, winograd
from wgtorch.ops.constant_pad import constant_pad, cropped
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, varies
from wgtorch.ops.core.spatial import Axis
from wgtorch.ops.core.value import Value
from wgtorch.ops.matmul import add_bias, matmul, require_floats
from wgtorch.ops.pointwise import clamp

SIGNATURE = (
    "Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
    "bool transposed, int[] output_padding, int groups"
)
NAMES = ("aten.convolution.default", "et_vk.conv_with_clamp.default")
MAX_DEPTHWISE_WIDTH = 15
"""The depthwise kernel unrolls a row of taps."""


def _taps(x: Value, weight: Value, *settings: Any) -> int:
    *_, transposed, _, groups = settings[:7]
    return math.prod(weight.shape) // (weight.shape[1] * groups if transposed else weight.shape[0])


def _clamped_by_torch(torch: Any, *arguments: Any) -> Any:
    *settings, low, high = arguments
    result = torch.convolution(*settings)
    return result if low is None and high is None else result.clamp(low, high)


@operator("aten.convolution.default", SIGNATURE, traits="relative", terms=_taps)
def convolution(
    graph: Graph,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    pad: Sequence[int] = (),
) -> Value:
    """`pad` puts zeros around the input's sides first, as `constant_pad_nd` would."""
    require_floats(x, weight)
    x, before, padded = cropped(x, list(pad))
    shapes = f"an input of {list(x.shape)} and a weight of {list(weight.shape)}"
    require(not varies(*weight.shape), f"the shape of the weight, {list(weight.shape)}, varies")
    require(3 <= x.rank == weight.rank <= 5, f"{shapes} must both have rank 3, 4 or 5")
    require(
        groups > 0 and weight.size and weight.shape[0] % groups == 0,
        f"{shapes} do not make {groups} groups",
    )
    # From here the weight is [group, taps..., input channel, output channel].
    weight = weight.reshape((groups, -1, *weight.shape[1:]))
    taps = range(3, weight.rank)
    weight = weight.permute((0, *taps, 1, 2) if transposed else (0, *taps, 2, 1))
    channels = groups * weight.shape[-1]
    require(x.shape[1] == groups * weight.shape[-2], f"{shapes} disagree on channels")
    require(bias is None or bias.shape == (channels,), f"the bias must have shape [{channels}]")
    settings = (stride, padding, dilation, output_padding or [0])
    axes = _axes(padded[2:], weight.shape[1:-2], *settings, transposed=transposed)
    axes = [
        dataclasses.replace(axis, size=size, padding=axis.padding + zeros)
        for axis, size, zeros in zip(axes, x.shape[2:], before[2:], strict=True)
    ]

    x = x.move_axis(1, -1)
    shape = (x.shape[0], *(axis.result for axis in axes), channels)
    patches = groups == 1 and all(axis.is_patches for axis in axes)
    result: Value | None
    if x.shape[0] == 0:
        result = graph.full(shape, 0.0, "float32")
    elif transposed:
        tiled = patches and all(a.result == a.size * a.kernel for a in axes)
        result = _scatter_patches(graph, x, weight) if tiled else _phases(graph, x, weight, axes)
    elif patches and not any(axis.overhangs for axis in axes):
        result = _gather_patches(graph, x, weight, axes)
    elif weight.shape[-2:] == (1, 1) and len(axes) <= 2 and axes[-1].kernel <= MAX_DEPTHWISE_WIDTH:
        result = _depthwise(graph, x, weight, axes)
    else:
        result = winograd.convolve(graph, x, weight, axes)
    result = result or _implicit_gemm(graph, x, weight, axes)
    return add_bias(graph, result.reshape(shape), bias).move_axis(-1, 1)


@operator(
    "et_vk.conv_with_clamp.default",
    f"{SIGNATURE}, Scalar? min, Scalar? max",
    traits="relative",
    terms=_taps,
    reference=_clamped_by_torch,
)
def conv_with_clamp(graph: Graph, *arguments: Any, pad: Sequence[int] = ()) -> Value:
    *settings, low, high = arguments
    result = convolution(graph, *settings, pad)  # type: ignore[call-arg]
    return result if low is None and high is None else clamp(graph, result, low, high)


def _axes(
    sizes: Sequence[int], kernels: Sequence[int], *settings: list[int], transposed: bool
) -> list[Axis]:
    count = len(sizes)
    for name, given in zip(
        ("stride", "padding", "dilation", "output_padding"), settings, strict=True
    ):
        least = 0 if name.endswith("padding") else 1
        valid = len(given) in (1, count) and all(least <= item < 2**24 for item in given)
        require(valid, f"{name} must be 1 or {count} numbers of at least {least}, not {given}")
    spread = [given * (count // len(given)) for given in settings]
    axes = []
    for size, kernel, stride, padding, dilation, extra in zip(sizes, kernels, *spread, strict=True):
        reach = (kernel - 1) * dilation + 1
        if transposed:
            require(
                extra < max(stride, dilation), "output_padding must be below stride or dilation"
            )
            result = (size - 1) * stride - 2 * padding + reach + extra
        else:
            result = (size + 2 * padding - reach) // stride + 1
        problem = f"a kernel of {list(kernels)} does not fit an input of {list(sizes)}"
        require(size > 0 and result > 0 and reach < 2**30, problem)
        axes.append(Axis(size, kernel, stride, padding, dilation, result))
    return axes


def _gather_patches(graph: Graph, x: Value, weight: Value, axes: list[Axis]) -> Value:
    """Windows that do not overlap are rows of a plain matrix: 1x1 kernels and patch embeddings."""
    count, channels_last = len(axes), x.order[-1] == x.rank - 1
    for position, axis in enumerate(axes, 1):
        step = axis.stride if axis.kernel == 1 else 1
        x = x.narrow(position, 0, axis.result * axis.kernel, step)
    split = [length for axis in axes for length in (axis.result, axis.kernel)]
    x = x.reshape((x.shape[0], *split, x.shape[-1]))
    x = x.permute((0, *range(1, 2 * count, 2), *range(2, 2 * count + 1, 2), -1))
    if not channels_last:  # K follows the input's order in memory.
        x, weight = x.move_axis(-1, count + 1), weight.move_axis(-2, 1)
    weight = _flattened(graph, weight)
    return matmul(graph, x.reshape((1, -1, weight.shape[1])), weight)


def _scatter_patches(graph: Graph, x: Value, weight: Value) -> Value:
    """When each input pixel paints a patch of its own, the result is a view of a matrix product."""
    count, channels = x.rank - 2, x.shape[-1]
    matrix = weight.move_axis(-2, 1).reshape((1, channels, -1))
    product = matmul(graph, x.reshape((1, -1, channels)), matrix)
    product = product.reshape((*x.shape[:-1], *weight.shape[1:-2], -1))
    pairs = [axis for pixel in range(1, count + 1) for axis in (pixel, pixel + count)]
    return product.permute((0, *pairs, -1))


def _depthwise(graph: Graph, x: Value, weight: Value, axes: list[Axis]) -> Value:
    down, across = axes if len(axes) == 2 else (Axis(1, 1, 1, 0, 1, 1), axes[0])
    images, channels = x.shape[0], x.shape[-1]
    weight = weight.reshape((channels, down.kernel, across.kernel)).move_axis(0, -1)
    inputs = {
        "x": x.reshape((images, down.size, across.size, channels)),
        "weight": gemm.padded(graph, weight, 2) if weight.is_constant else weight,
    }
    vectors = ceil_div(channels, 4)
    constants = {"down": down, "across": across, "IMAGES": images, "VECTORS": vectors}

    def kernel(strip: int) -> Kernel:
        count = images * down.result * ceil_div(across.result, strip) * vectors
        settings = {**constants, "STRIP": strip, "SLICES": 1}
        return Kernel(
            f"strip-{strip}", "depthwise.wgsl", ceil_div(count, 128), 128, settings, down.kernel + 1
        )

    shape = (images, down.result, across.result, channels)
    # Longer strips load less, but there must be enough of them to keep the device busy.
    enough = 2**12 if graph.target.software else 2**16

    def starves(each: Kernel) -> bool:
        return graph.typical(each.groups) * each.threads < enough and each.name != "strip-1"

    def kernels() -> list[Kernel]:
        strips = sorted(map(kernel, (4, 2, 1)), key=starves)
        if not 1 < down.kernel <= MAX_DEPTHWISE_WIDTH:
            return strips
        count, teams = math.prod(shape[:3]) * vectors, 32 if down.kernel <= 8 else 16
        settings = {**constants, "STRIP": 1, "SLICES": down.kernel}
        sliced = Kernel(
            "sliced", "depthwise.wgsl", ceil_div(count, teams), teams * down.kernel, settings
        )
        waits = graph.typical(count) <= 16 * down.kernel**2 * graph.target.cores
        return [sliced, *strips] if waits and not graph.target.software else [*strips, sliced]

    flops = 2 * math.prod(shape) * down.kernel * across.kernel
    return graph.launch("depthwise", kernels, inputs, shape, flops=flops)


def _implicit_gemm(graph: Graph, x: Value, weight: Value, axes: list[Axis]) -> Value:
    # Each tap takes whole vectors of channels, so the weight has zeros where the input has none.
    matrix = _flattened(graph, _padded(graph, weight, weight.shape[1:-2]))
    return _launch(graph, x, weight, matrix, axes, axes, phases=None)


def _phases(graph: Graph, x: Value, weight: Value, axes: list[Axis]) -> Value:
    """A transposed convolution, with no work on the zeros that a stride would insert.

    The outputs at one place within a stride, a phase, use every stride-th tap. So it is a
    convolution of stride 1 whose columns are each phase's channels. A dilated axis has one phase.
    """
    phases = [axis.stride if axis.dilation == 1 else 1 for axis in axes]
    coarse = [
        dataclasses.replace(
            axis,
            kernel=ceil_div(axis.kernel, count),
            stride=axis.stride // count,
            padding=axis.padding // count,
            result=ceil_div(axis.result + axis.padding % count, count),
        )
        for axis, count in zip(axes, phases, strict=True)
    ]
    split = [n for axis, count in zip(coarse, phases, strict=True) for n in (axis.kernel, count)]
    end = len(split) + 1

    def by_phase(value: Value) -> Value:
        value = value.reshape((value.shape[0], *split, *value.shape[-2:]))
        return value.permute((0, *range(1, end, 2), end, *range(2, end, 2), end + 1))

    whole_taps = [axis.kernel * count for axis, count in zip(coarse, phases, strict=True)]
    if weight.is_constant and whole_taps == list(weight.shape[1:-2]):
        matrix = gemm.padded(graph, by_phase(weight), len(axes) + 1, -1)
    else:
        matrix = by_phase(_padded(graph, weight, whole_taps))
        matrix = matrix if matrix.is_constant else graph.copy(matrix)
    matrix = matrix.reshape((weight.shape[0], -1, math.prod(phases) * matrix.shape[-1]))
    return _launch(graph, x, weight, matrix, coarse, axes, phases)


def _padded(graph: Graph, weight: Value, taps: Sequence[int]) -> Value:
    """With zeros up to these taps, and to whole vectors of channels."""
    shape = (weight.shape[0], *taps, *(ceil_div(n, 4) * 4 for n in weight.shape[-2:]))
    if weight.is_constant:
        return graph.constants.packed(weight, shape)
    extra = [wanted - n for wanted, n in zip(shape, weight.shape, strict=True)]
    return constant_pad(graph, weight, [n for each in extra[::-1] for n in (0, each)], 0.0)


def _launch(
    graph: Graph,
    x: Value,
    weight: Value,
    matrix: Value,
    axes: list[Axis],
    results: list[Axis],
    phases: list[int] | None,
) -> Value:
    """The rows of the product follow `axes`. They differ from `results` if there are phases."""
    groups, (channels, outputs) = weight.shape[0], weight.shape[-2:]
    if x.order[-1] != x.rank - 1 and channels > 4:
        x = graph.copy(x)
    rows, stored = (x.shape[0] * math.prod(a.result for a in each) for each in (axes, results))
    problem = gemm.Problem(groups, rows, matrix.shape[2], matrix.shape[1], gathers=True)
    kernels = gemm.candidates(
        graph,
        "convolution.wgsl",
        problem,
        axes=axes,
        results=results,
        phases=phases,
        padded_channels=ceil_div(channels, 4) * 4,
        padded_outputs=ceil_div(outputs, 4) * 4,
    )
    inputs = {"a": x.reshape((*x.shape[:-1], groups, channels)), "b": matrix}
    flops = 2 * weight.size * rows
    return graph.launch("convolution", kernels, inputs, (stored, groups, outputs), flops=flops)


def _flattened(graph: Graph, weight: Value) -> Value:
    """[group, K, output channel]"""
    if not weight.is_constant and weight.order[-1] != weight.rank - 1:
        weight = graph.copy(weight)
    return weight.reshape((weight.shape[0], -1, weight.shape[-1]))
