"""The OpInfo entries that export refuses on at least one sample, and why. All others must pass."""

from __future__ import annotations

from typing import NamedTuple


class Reason(NamedTuple):
    """`pattern` is found in the error."""

    why: str
    pattern: str


_ENTRIES = {
    Reason("It draws random numbers.", "random numbers|training mode"): """
        bernoulli cauchy exponential geometric log_normal multinomial nn.functional.alpha_dropout
        nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d
        nn.functional.feature_alpha_dropout.with_train
        nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
        nn.functional.multi_head_attention_forward nn.functional.rrelu
        nn.functional.scaled_dot_product_attention normal normal.in_place normal.number_mean
        pca_lowrank rand_like randint randint_like randn randn_like svd_lowrank uniform
    """,
    Reason(
        "It updates a norm's statistics, which takes a module with gradients.", "training mode"
    ): """
        _native_batch_norm_legit native_batch_norm nn.functional.batch_norm
        nn.functional.instance_norm
    """,
    Reason(
        "Its result's shape, or the path that it takes, depends on the data.",
        "data-dependent|DataDependent|DynamicOutputShape|Unbacked",
    ): """
        __getitem__ allclose argwhere corrcoef cov equal linalg.lstsq linalg.lstsq.grad_oriented
        masked_select narrow nn.functional.ctc_loss nn.functional.gaussian_nll_loss nonzero
        repeat_interleave tensor_split unique unique_consecutive
    """,
    Reason("It returns no tensor.", "Python number|no tensors"): """
        broadcast_shapes item
    """,
    Reason(
        "It needs sparse tensors, or a dtype that programs lack.",
        "dense tensor|to_sparse|tensors are not supported",
    ): """
        hash_tensor short sparse.mm.reduce sparse.sampled_addmm to_sparse
    """,
    Reason("torch decomposes its second result wrongly.", "second result"): """
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    """,
    Reason(
        "It needs QR, LDL, singular values, eigenvalues or a matrix function.",
        "no kernel|not supported for complex",
    ): """
        geqrf linalg.cond linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh
        linalg.householder_product linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve
        linalg.matrix_norm linalg.matrix_rank linalg.matrix_rank.hermitian linalg.matrix_sqrth
        linalg.norm linalg.norm.subgradients_at_zero linalg.pinv linalg.pinv.hermitian
        linalg.pinv.singular linalg.polar linalg.qr linalg.svd linalg.svdvals matrix_exp norm.nuc
        ormqr pinverse svd
    """,
    Reason("It is a rare special function.", "no kernel"): """
        igamma igammac special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0
        special.bessel_y1 special.chebyshev_polynomial_t special.chebyshev_polynomial_u
        special.chebyshev_polynomial_v special.chebyshev_polynomial_w special.hermite_polynomial_h
        special.hermite_polynomial_he special.laguerre_polynomial_l special.legendre_polynomial_p
        special.modified_bessel_k0 special.modified_bessel_k1 special.scaled_modified_bessel_k0
        special.scaled_modified_bessel_k1 special.shifted_chebyshev_polynomial_t
        special.shifted_chebyshev_polynomial_u special.shifted_chebyshev_polynomial_v
        special.shifted_chebyshev_polynomial_w special.spherical_bessel_j0
    """,
    Reason("It is rare in models, and has no decomposition.", "no kernel"): """
        _segment_reduce.lengths _segment_reduce.offsets _upsample_bilinear2d_aa frexp histogram
        histogramdd nextafter
        nn.functional.linear_cross_entropy.chunked nn.functional.linear_cross_entropy.chunked_none
        resize_as_
    """,
}
REFUSED = {name: reason for reason, names in _ENTRIES.items() for name in names.split()}
DROPPED = {"as_strided.partial_views": 1}
"""How many samples read storage outside their own tensors, which no input can express."""
