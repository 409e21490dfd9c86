"""What kind of arithmetic each operator does. An operator that is not listed is approximate."""

from __future__ import annotations

from wgtorch.program.model import Call


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names(
    """_clone_dim_order alias as_strided clone detach diagonal expand flip lift_fresh permute
    pixel_shuffle pixel_unshuffle prepack repeat select slice split split_with_sizes squeeze t
    transpose unbind unfold unsqueeze view"""
)
"""The results hold only elements of the first argument, at fixed places."""

MOVES = VIEWS | _names(
    """_to _to_dim_order _upsample_nearest_exact as_strided_scatter cat constant_pad_nd copy
    diagonal_scatter embedding fill full full_like gather index index_select masked_fill
    masked_scatter reflection_pad replication_pad scalar_tensor select_scatter slice_scatter stack
    upsample_nearest where"""
)
"""The results hold only elements of the arguments."""

SELECTIONS = _names(
    """adaptive_max_pool argmax argmin cummax cummin kthvalue max max_pool_with_indices median min
    sort topk"""
)
"""The last result may be indices, which ties leave open."""

ROUNDINGS = _names("ceil floor round round_to_half sign trunc")

EXACT = (
    MOVES
    | SELECTIONS
    | ROUNDINGS
    | _names(
        """abs amax amin clamp copysign eq fmax fmin ge gt hardshrink hardtanh isinf isnan le lt
        maximum minimum ne neg relu"""
    )
)
"""Nothing is rounded."""

CONVOLUTIONS = _names("conv_with_clamp convolution")
PRODUCTS = _names("bmm linear mm")
RESAMPLING = _names(
    """_upsample_bicubic_aa _upsample_bilinear_aa grid_sampler_ upsample_bicubic upsample_bilinear
    upsample_linear upsample_trilinear"""
)

RELATIVE = (
    CONVOLUTIONS
    | PRODUCTS
    | RESAMPLING
    | _names(
        """_adaptive_avg_pool _prelu_kernel _softmax adaptive_avg_pool add addmm avg_pool cumprod
        cumsum div exp layer_norm leaky_relu mean mul native_group_norm native_layer_norm pow prod
        reciprocal rms_norm rsqrt rsub scaled_dot_product_attention sqrt std sub sum var var_mean"""
    )
)
"""The error shrinks with the values. Others may be off by a fixed amount near their zeros."""

HOMOGENEOUS = (
    VIEWS
    | RESAMPLING
    | _names(
        """_adaptive_avg_pool _prelu_kernel abs adaptive_avg_pool adaptive_max_pool amax amin
        avg_pool cat div leaky_relu max_pool_with_indices mean neg reflection_pad relu
        replication_pad sum upsample_nearest"""
    )
)
"""A positive factor on the first argument becomes the same factor on the result."""

TRIGONOMETRY = _names("acos asin atan atan2 cos sin tan")
"""WGSL promises only 11 bits of these."""


def stem(call: Call) -> str:
    """`aten.view_copy.default` is `view`, and `aten.avg_pool2d.default` is `avg_pool`."""
    if call.name == "aten.round.decimals":
        return "round_decimals"  # Unlike its namesake, it multiplies and divides.
    name = call.name.partition(".")[2].partition(".")[0].removesuffix("_copy")
    return name.replace("1d", "").replace("2d", "").replace("3d", "")
