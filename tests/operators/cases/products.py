"""Matrix products and convolutions. Each loader has a case that tries every tile."""

import math

from tests.operators.harness import Case, floats, given, image, integers, weights

SINGLE = {"precisions": ("float32",)}
USUAL = {"every_kernel": False}
ONCE = SINGLE | USUAL


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, extra=None, **options):
    def listed(setting):
        return list(setting) if isinstance(setting, tuple) else [setting]

    settings = [listed(stride), listed(padding), listed(dilation)]
    settings += [extra is not None, listed(extra or 0), groups]
    return Case("convolution", x, weight, bias, *settings, **options)


def quantized(rows, groups, bits, group=32):
    """Words and scales. Every level occurs, and scales have either sign."""
    bounds = {"low": -(2**31), "high": 2**31, "dtype": "int32", "constant": True}
    return integers(rows, groups * group * bits // 32, **bounds), weights(rows, groups, scale=0.01)


def quantized_linear(x, n, bits, bias=None, group=32, **options):
    weight = quantized(n, -(-x.shape[-1] // group), bits, group)
    return Case("wgtorch.quantized_linear", x, *weight, bias, bits, **options)


def quantized_embedding(index, groups, bits, width=None, **options):
    return Case(
        "wgtorch.quantized_embedding", *quantized(7, groups, bits), index, bits, width, **options
    )


def chosen(rows):
    """With an expert that none chooses, and one counted from the end."""
    return given([(0, -1, 2, 0, 0)[n * n % 7 % 5] for n in range(rows)])


def quantized_experts(x, count, n, bits, **options):
    weight = quantized(count * n, -(-x.shape[-1] // 32), bits)
    arguments = x, *weight, chosen(x.shape[0]), bits, count
    return Case("wgtorch.quantized_expert_linear", *arguments, **options)


CASES = [
    # Larger than every tile, and a multiple of none.
    Case("mm", floats(137, 301), floats(301, 139), **SINGLE),
    Case("linear", floats(2, 67, 136), weights(132, 136), weights(132), precisions=("float16",)),
    Case("mm", floats(1, 1), floats(1, 1), **USUAL),
    Case("mm", floats(3, 0), floats(0, 2), **ONCE),
    Case("mm", given([[1.0, 2, 3], [math.inf, 1, 1]]), given([[1.0], [2], [math.inf]]), **ONCE),
    Case("mm", floats(67, 1000, order=(1, 0)), weights(1000, 65), **ONCE),
    Case("bmm", floats(3, 5, 7), floats(3, 7, 11, order=(0, 2, 1)), **USUAL),
    Case("addmm", weights(5), floats(3, 7), weights(7, 5), **USUAL),
    Case("addmm", floats(3, 1), floats(3, 7), floats(7, 5), 0.5, -2, **ONCE),
    Case("addmm", given([math.nan]), floats(3, 7), floats(7, 5), 0, 2, **ONCE),
    Case("linear", floats(1, 1031), weights(13, 1031), None, **SINGLE),
    Case("linear", floats(7), weights(7), None, **ONCE),
    Case("addmm", weights(67), floats(3, 136), weights(136, 67), precisions=("float16",), **USUAL),
    quantized_linear(floats(1, 2848), 37, 4, weights(37), precisions=("float16",)),
    quantized_linear(floats(67, 107), 71, 4, **ONCE),
    quantized_linear(floats(3, 1, 165), 13, 8, weights(13), group=64, **USUAL),
    quantized_linear(floats(37, 96, order=(1, 0)), 44, 8, **ONCE),
    quantized_linear(floats(0, 32), 3, 4, **ONCE),
    Case("wgtorch.expert_linear", floats(3, 37), weights(5, 13, 37), chosen(3), **USUAL),
    Case("wgtorch.expert_linear", floats(71, 22), floats(3, 9, 22), chosen(71), **ONCE),
    Case("wgtorch.expert_linear", floats(0, 4), weights(3, 2, 4), integers(0), **ONCE),
    quantized_experts(floats(2, 96), 4, 11, 8, **ONCE),
    quantized_experts(floats(67, 107), 5, 37, 4, **ONCE),
    quantized_embedding(integers(2, 5, low=0, high=7), 3, 4),
    quantized_embedding(integers(5, low=0, high=7, dtype="int32"), 2, 8, 37),
    quantized_embedding(integers(low=0, high=7), 1, 4, 30, **SINGLE),
    conv(
        image(2, 12, 13, 11), weights(37, 12, 3, 3), weights(37), padding=1, precisions=("float16",)
    ),
    conv(floats(2, 3, 17, 14), weights(8, 3, 5, 3), None, (2, 1), (3, 0), (1, 2), **SINGLE),
    conv(floats(1, 10, 9, 8), floats(6, 5, 2, 3), floats(6), padding=(0, 2), groups=2, **ONCE),
    conv(image(1, 3, 7, 7), weights(6, 1, 3, 3), None, groups=3, **ONCE),
    conv(image(2, 8, 7, 9), weights(5, 8, 1, 1), weights(5), stride=2, **ONCE),
    conv(image(1, 8, 3, 3), weights(4, 8, 1, 1), None, padding=1, **ONCE),
    conv(floats(2, 3, 9, 13), weights(7, 3, 4, 4), weights(7), stride=4, **ONCE),
    conv(image(1, 4, 6, 6), weights(4, 4, 2, 2), None, stride=2, **ONCE),
    conv(floats(2, 5, 19), weights(3, 5, 4), weights(3), 3, 2, 2, **ONCE),
    conv(floats(1, 2, 5, 6, 7), weights(3, 2, 2, 3, 2), None, (1, 2, 2), (1, 0, 1), **ONCE),
    # Depthwise.
    conv(image(2, 12, 11, 13), weights(12, 1, 3, 3), weights(12), padding=1, groups=12),
    conv(floats(1, 7, 12, 15), weights(7, 1, 5, 3), None, 2, (2, 3), (1, 2), groups=7),
    conv(floats(2, 5, 17), floats(5, 1, 4), floats(5), 3, 1, groups=5, **ONCE),
    # Transposed.
    conv(image(2, 8, 5, 3), weights(8, 3, 2, 2), weights(3), stride=2, extra=0, **USUAL),
    conv(image(1, 4, 3, 3), weights(4, 2, 1, 1), None, stride=2, extra=1, **ONCE),
    conv(floats(2, 6, 5, 4), weights(6, 5, 3, 4), None, (3, 2), (1, 2), (2, 1), 2, (2, 1), **ONCE),
    conv(image(2, 6, 7), weights(6, 5, 8), weights(5), stride=4, padding=2, extra=0, **USUAL),
    conv(floats(1, 3, 4, 5), floats(3, 4, 3, 2), None, (2, 3), (3, 0), extra=(1, 2), **ONCE),
    conv(floats(1, 3, 10), floats(3, 6, 3), floats(6), padding=1, extra=0, **ONCE),
    conv(floats(1, 2, 3, 2, 4), weights(2, 3, 2, 3, 2), None, 2, extra=0, **ONCE),
    *(
        Case(
            "et_vk.conv_with_clamp.default",
            *conv(image(1, 4, 5, 5), weights(4, 1, 3, 3), weights(4), groups=4).arguments,
            *bounds,
            **ONCE,
        )
        for bounds in [(0, math.inf), (None, 0.5), (-1, None), (0, 6)]
    ),
]
