"""Products that the float kernels do not take, and what follows from a matrix's factors."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wgtorch.exporter.fx.internals import enable_python_dispatcher
from wgtorch.exporter.rewrite.rules.table import rule
from wgtorch.ops import integer_matmul

aten = torch.ops.aten


@torch.library.custom_op("wgtorch::integer_matmul", mutates_args=())
def _integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = integer_matmul.in_torch(torch, a, b)
    return result


@_integer_matmul.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


@rule("aten.mm.default", "aten.bmm.default")
def _product(a: Tensor, b: Tensor) -> Any:
    return NotImplemented if a.is_floating_point() else _integer_matmul(a, b)


@rule("aten._int_mm.default")
def _product_of_bytes(a: Tensor, b: Tensor) -> Any:
    return _integer_matmul(a.int(), b.int())


@rule("aten.addbmm.default")
def _add_products(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@rule("aten._trilinear.default")
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """`axes` are those that each operand lacks, and then those that are summed."""
    rank = a.dim() + len(axes[0])

    def without(lacking: Sequence[int]) -> str:
        left_out = {axis % rank for axis in lacking}
        return "".join(string.ascii_letters[n] for n in range(rank) if n not in left_out)

    return torch.einsum("{},{},{}->{}".format(*map(without, axes[:4])), a, b, c)


def _triangular(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    with enable_python_dispatcher():  # Its shape rule takes lengths that vary only so.
        result: Tensor = aten.linalg_solve_triangular(a, b, upper=upper, unitriangular=unit)
    return result


def _followed(pivots: Tensor, rows: int, *, backwards: bool = False) -> Tensor:
    """A column with the place that the swaps take each row to, or else bring it from."""
    places = torch.arange(rows).expand(*pivots.shape[:-1], rows)
    for row in range(pivots.shape[-1])[:: -1 if backwards else 1]:
        other = pivots[..., row, None].long() - 1
        places = torch.where(places == row, other, torch.where(places == other, row, places))
    return places[..., None]


def _rows_at(x: Tensor, places: Tensor) -> Tensor:
    x, places = torch.broadcast_tensors(x, places)  # type: ignore[no-untyped-call]
    return x.gather(-2, places)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype).expand(like.shape)


@rule("aten.lu_unpack.default")
def _lu_unpack(factors: Tensor, pivots: Tensor, data: bool = True, order: bool = True) -> Any:
    rows, rank, nothing = factors.shape[-2], min(factors.shape[-2:]), factors.new_empty(0)
    lower = factors[..., :rank].tril(-1) + torch.eye(rows, rank, dtype=factors.dtype)
    triangles = (lower, factors[..., :rank, :].triu()) if data else (nothing, nothing)
    if not order:
        return nothing, *triangles
    return (_followed(pivots, rows) == torch.arange(rows)).to(factors.dtype), *triangles


@rule("aten.linalg_lu.default")
def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    factors, pivots, _ = aten.linalg_lu_factor_ex(a, pivot=pivot)
    return _lu_unpack(factors, pivots, True, pivot)


@rule("aten.linalg_lu_solve.default")
def _lu_solve(
    factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _lu_solve(factors, pivots, b.mT, adjoint=not adjoint).mT
    places = _followed(pivots, factors.shape[-1], backwards=not adjoint)
    if adjoint:
        halfway = _triangular(factors.mT, b, False)
        return _rows_at(_triangular(factors.mT, halfway, True, unit=True), places)
    return _triangular(factors, _triangular(factors, _rows_at(b, places), False, unit=True), True)


@rule("aten._linalg_solve_ex.default")
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    factors, pivots, info = aten.linalg_lu_factor_ex(a)
    vectors = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    solution = _lu_solve(factors, pivots, b[..., None] if vectors else b, left=left)
    # torch may factor the transpose, so its factors are other ones.
    return solution[..., 0] if vectors else solution, None, None, info


@rule("aten.linalg_inv_ex.default")
def _inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    factors, pivots, info = aten.linalg_lu_factor_ex(a)
    return _lu_solve(factors, pivots, _identity(a)), info


def _pivots_and_sign(a: Tensor) -> tuple[Tensor, Tensor]:
    factors, pivots, _ = aten.linalg_lu_factor_ex(a)
    swaps = (pivots != torch.arange(a.shape[-1]) + 1).sum(-1)
    return factors.diagonal(0, -2, -1), 1 - 2 * (swaps % 2)


@rule("aten._linalg_det.default")
def _determinant(a: Tensor) -> Any:
    diagonal, sign = _pivots_and_sign(a)
    return diagonal.prod(-1) * sign, None, None


@rule("aten._linalg_slogdet.default")
def _log_determinant(a: Tensor) -> Any:
    diagonal, sign = _pivots_and_sign(a)
    return diagonal.sign().prod(-1) * sign, diagonal.abs().log().sum(-1), None, None


@rule("aten.triangular_solve.default")
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> Any:
    solution = _triangular(a.mT if transpose else a, b, upper != transpose, unit)
    return solution, a.expand(*solution.shape[:-2], -1, -1)


@rule("aten.cholesky_solve.default")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _triangular(lower.mT, _triangular(lower, b, False), True)


@rule("aten.cholesky_inverse.default")
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_solve(_identity(factor), factor, upper)
