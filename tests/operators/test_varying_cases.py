"""Every operator case again with lengths that vary: it is right at each size, or it is refused."""

import zlib

import numpy as np
import pytest

from tests.operators.harness import all_cases, assert_close, default_choices, kernel_choices
from tests.operators.variable import points, poison, results_in_torch, size
from wgtorch.errors import WgtorchError
from wgtorch.program.builder import Builder
from wgtorch.program.model import Tensor
from wgtorch.runtime.gpu.runner import Runner

VARY_IN_EVERY_MODEL = [
    "convolution",
    "max_pool2d_with_indices",
    "avg_pool2d",
    "_adaptive_avg_pool2d",
    "upsample_nearest2d",
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "_upsample_bilinear2d_aa",
    "grid_sampler_2d",
    "constant_pad_nd",
    "reflection_pad2d",
    "bmm",
    "addmm",
    "scaled_dot_product_attention",
    "_softmax",
    "native_layer_norm",
    "var_mean",
    "mean",
    "cumsum",
    "argmax",
    "sort",
    "topk",
    "embedding",
    "gather",
    "index",
    "index_put",
    "scatter_add",
    "cat",
    "slice_copy",
    "flip",
    "pixel_shuffle",
]
SOME_LENGTH_IS_FIXED = """
    _native_batch_norm_legit _native_batch_norm_legit_no_training _pdist_forward _prelu_kernel
    addmm as_strided_scatter cat col2im conv_with_clamp convolution expand_copy expert_linear
    fourier gather grid_sampler_2d grid_sampler_3d layer_norm linear mm native_group_norm
    native_layer_norm next_token nms pixel_shuffle pixel_unshuffle quantized_expert_linear
    quantized_linear recurrent rms_norm roi_align scaled_dot_product_attention scatter
    slice_scatter split_copy split_with_sizes_copy sub unbind_copy view_copy
    causal_convolution gated_delta_rule randn selective_scan top_logprobs wkv
"""
"""In some case of these, a constant or an argument ties a length. In no other operator's."""
EVERY_LENGTH_IS_FIXED = {
    "wgtorch.randn.default(Tint64[5],[2,5,103])",
    "aten.linear.default(T[1,1031],C[13,1031],None)",
    "aten.linear.default(T[7],C[7],None)",
    "wgtorch.quantized_linear.default(T[0,32],Cint32[3,4],C[3,1],None,4)",
    "wgtorch.expert_linear.default(T[0,4],C[3,2,4],Tint64[0])",
    "aten.layer_norm.default(T[1,140000],[140000],None,None,1e-05)",
    "aten.native_group_norm.default(T[2,12,5,7],C[12],C[12],2,12,35,3,1e-05)",
    "aten.native_group_norm.default(T[3,6,7],None,T[6],3,6,7,6,0.1)",
    "aten.native_group_norm.default(T[2,12,38,39],None,None,2,12,1482,2,0.1)",
    "aten.native_group_norm.default(T[1,8,210,196],None,None,1,8,41160,1,1e-05)",
    "aten.cat.default([T[2,3,3,5],T[2,0,3,5],C[2,2,3,5],T[0]],-3)",
}
PLACED = ("wgtorch.write_cache", "wgtorch.cached_attention")
"""A case's places fix its tokens, and a cache cannot vary. tests/generation varies the tokens."""
NO_ORACLE_WHEN_SHORT = (
    # A dilated window lies wholly in the padding, and torch's index for it is arbitrary.
    "aten.max_pool2d_with_indices.default(T[5,11,9]",
    # For an image one pixel wide, torch repeats the first row.
    "aten._upsample_bicubic2d_aa.vec(T[1,5,17,13],None",
    # Of one element the result is 0, and torch's is its rounding error.
    "aten._native_batch_norm_legit.no_stats(T[2,5,7]",
)


def rebuilt(fixed, sizes):
    """The same calls, with each input length that is a key of `sizes` replaced."""
    builder, refs = Builder(), {}
    for index, (name, shape) in zip(fixed.input_ids, fixed.input_shapes.items(), strict=True):
        refs[index] = builder.input(
            name, [sizes.get(n, n) for n in shape], fixed.tensor(index).dtype
        )
    for index, entry in enumerate(fixed.values):
        if isinstance(entry, Tensor) and entry.data is not None:
            refs[index] = builder.constant(entry.data)
    for call in fixed.chain:
        written = fixed.writes(call)
        dtype = fixed.tensor(written[0]).dtype if written else None
        made = builder.call(call.name, *fixed.arguments(call, refs), dtype=dtype)
        made = made if isinstance(made, tuple) else [made]
        if len(made) != len(written):
            raise WgtorchError("the number of results differs")
        refs.update(zip(written, made, strict=True))
    return builder.build([refs[index] for index in fixed.output_ids])


def lengths(fixed):
    return sorted({n for shape in fixed.input_shapes.values() for n in shape if n > 1})


def most_varied(fixed):
    """Each length varies as widely as the operator allows: downwards, upwards or both."""
    program, sizes = None, {}
    for length in lengths(fixed):
        above = length + min(length, 70)
        for low, high in ((1, above), (length // 2 + 1, above), (length, above), (1, length)):
            tried = sizes | {length: size(f"n{length}", low, high, length)}
            try:
                program, sizes = rebuilt(fixed, tried), tried
                break
            except WgtorchError:
                continue
    return program


def resized(array, shape):
    places = (np.arange(n) % max(old, 1) for n, old in zip(shape, array.shape, strict=True))
    result = array[np.ix_(*places)] if shape else array
    if (
        array.dtype.kind == "f" and result.size > 1
    ):  # Repeats would be ties, which torch leaves open.
        factors = np.random.default_rng(0).uniform(0.5, 1, shape).astype(array.dtype)
        factors[tuple(map(slice, array.shape))] = 1
        result = result * factors
    return result


def check(case, device, choose):
    fixed, examples, _ = case.build()
    if (program := most_varied(fixed)) is None:
        return 0
    random, compared = np.random.default_rng(zlib.crc32(repr(case).encode())), 0
    for choices in choose(program, device.target):
        with Runner(program, device, choices=choices) as runner:
            for point in points(program, random):
                at = program.specialise(**point)
                inputs = list(map(resized, examples, at.input_shapes.values()))
                try:
                    expected = results_in_torch(at, inputs)
                except (RuntimeError, IndexError):
                    continue  # The case's indices do not fit this size.
                if min(point.values()) < 3 and repr(case).startswith(NO_ORACLE_WHEN_SHORT):
                    continue
                poison(runner)
                if any(x.dtype == np.int64 and (x != x.astype(np.int32)).any() for x in expected):
                    with pytest.raises(WgtorchError, match="does not fit the 32 bits"):
                        runner.run(*inputs)
                    continue
                precision = "float16" if case.dtype == "float16" else "float32"
                for got, wanted in zip(runner.run(*inputs), expected, strict=True):
                    assert_close(got, wanted, precision, case.floor, f"{case} {point} {choices}")
                compared += 1
    return compared


def cases_of(name):
    cases = (case for case in all_cases() if case.name.split(".")[1] == name)
    return (case for case in cases if "float32" in case.precisions)


@pytest.mark.parametrize("name", VARY_IN_EVERY_MODEL)
def test_common_operators_take_varying_lengths(name, device):
    assert any(check(case, device, default_choices) >= 2 for case in cases_of(name))


def test_exactly_the_listed_cases_refuse_lengths_that_vary():
    some, every = set(), set()
    for case in (c for c in all_cases() if "float32" in c.precisions):
        if case.name.startswith(PLACED):
            continue
        fixed = case.build()[0]
        program = most_varied(fixed)
        if len(program.sizes if program else ()) < len(lengths(fixed)):
            some.add(case.name.split(".")[1])
            every |= set() if program else {repr(case)}
    assert some == set(SOME_LENGTH_IS_FIXED.split())
    assert every == EVERY_LENGTH_IS_FIXED


@pytest.mark.slow
@pytest.mark.parametrize("case", [c for c in all_cases() if "float32" in c.precisions], ids=str)
def test_every_case_and_kernel(case, device):
    varies = bool(lengths(case.build()[0])) and repr(case) not in EVERY_LENGTH_IS_FIXED
    varies = varies and not case.name.startswith(PLACED)
    compared = check(case, device, kernel_choices if case.every_kernel else default_choices)
    assert bool(compared) == varies
