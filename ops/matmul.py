"""Matrix products: mm, bmm, addmm and linear, all on one core."""

from __future__ import annotations

import math

from wgtorch.errors import require
from wgtorch.ops import excitation, gemm, matvec, matvec_kernels
from wgtorch.ops.core.graph import Graph, Number
from wgtorch.ops.core.layout import is_vectorisable
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import example, largest, smallest
from wgtorch.ops.core.value import Value


def require_floats(*values: Value | None) -> None:
    dtypes = [value.dtype for value in values if value is not None and not value.is_float]
    require(not dtypes, f"only floating-point tensors are supported, not {', '.join(dtypes)}")


def matmul(graph: Graph, a: Value, b: Value) -> Value:
    """[batch, m, k] times [batch, k, n]."""
    require_floats(a, b)
    (batch, m, k), n = a.shape, b.shape[2]
    problem = f"cannot multiply {list(a.shape)} by {list(b.shape)}"
    require(b.shape[:2] == (batch, k), problem.replace("[1, ", "[") if batch == 1 else problem)
    if 0 in (batch, m, n, k):
        return graph.full((batch, m, n), 0.0, "float32")
    if batch != 1 and len(b.layout) == 1 and b.layout[0].strides[0] == 0:
        return matmul(graph, a.reshape((1, batch * m, k)), b.narrow(0, 0, 1)).reshape((batch, m, n))

    pieces = graph.constants.cut(b, 2) if b.is_constant else [b]
    return graph.concatenate([_launch(graph, a, piece) for piece in pieces], 2)


def _launch(graph: Graph, a: Value, b: Value) -> Value:
    problem = gemm.Problem(a.shape[0], a.shape[1], b.shape[2], a.shape[2])
    a = operand(graph, a, problem.n)
    # A weight is packed in one way. Rows suit a decoder, but have no direct tiles for an encoder.
    few = graph.has_sizes and smallest(problem.m) <= matvec_kernels.FEW_ROWS
    few = few and (graph.has_state or largest(problem.m) <= matvec_kernels.MANY_ROWS)
    if b.is_constant and problem.batch == 1 and few:
        rows = b.reshape(b.shape[1:]).permute((1, 0))
        if not (is_vectorisable(rows.layout) and graph.constants.fits(rows)):
            rows = gemm.padded(graph, rows, 1, shared=True)
        return matvec.launch(graph, a, {"b": rows}, problem.n)
    inputs = {"a": a, "b": operand(graph, b, problem.m)}
    kernels = gemm.candidates(graph, "matmul.wgsl", problem)
    shape = (problem.batch, problem.m, problem.n)
    result = graph.launch(
        "matmul", kernels, inputs, shape, flops=problem.flops, rereads={"a": problem.rereads}
    )
    if b.is_constant and problem.batch == 1:
        graph.origins[result.block] = excitation.Stage(a, inputs["b"], problem.n)
    return result


def operand(graph: Graph, value: Value, uses: int) -> Value:
    """Rows should be contiguous. A large operand that is read often is worth a transposing copy."""
    if value.is_constant:
        return gemm.padded(graph, value, 2, shared=True)
    scattered = value.order[-1] != 2 and value.shape[2] != 1
    costly = example(uses) >= 64 and example(value.size) >= 2**16
    return graph.copy(value) if scattered and costly else value


def add_bias(graph: Graph, x: Value, bias: Value | None) -> Value:
    require_floats(bias)
    return x if bias is None else graph.pointwise("add", "a + b", [x, bias.expand(x.shape)])


def _depth(a: Value, *others: object) -> int:
    return a.shape[-1]


@operator("aten.mm.default", "Tensor self, Tensor mat2", traits="relative", terms=_depth)
def mm(graph: Graph, a: Value, b: Value) -> Value:
    require(a.rank == b.rank == 2, f"expected matrices, got {list(a.shape)} and {list(b.shape)}")
    product = matmul(graph, a.reshape((1, *a.shape)), b.reshape((1, *b.shape)))
    return product.reshape(product.shape[1:])


@operator("aten.bmm.default", "Tensor self, Tensor mat2", traits="relative", terms=_depth)
def bmm(graph: Graph, a: Value, b: Value) -> Value:
    require(a.rank == b.rank == 3, f"expected rank 3, got {list(a.shape)} and {list(b.shape)}")
    return matmul(graph, a, b)


@operator(
    "aten.addmm.default",
    "Tensor self, Tensor mat1, Tensor mat2, Scalar beta=1, Scalar alpha=1",
    traits="relative",
    terms=lambda bias, a, *others: a.shape[-1],
)
def addmm(graph: Graph, bias: Value, a: Value, b: Value, beta: Number, alpha: Number) -> Value:
    require_floats(bias)
    product = mm(graph, a, b)
    bias = bias.expand(product.shape)
    if beta == 0:  # As in torch, not even a NaN in the bias gets through.
        return graph.pointwise("mul", "a * b", [product, float(alpha)])
    if alpha == beta == 1:
        return add_bias(graph, product, bias)
    return graph.pointwise("addmm", "a * b + c * d", [product, float(alpha), bias, float(beta)])


@operator(
    "aten.linear.default",
    "Tensor input, Tensor weight, Tensor? bias=None",
    traits="relative",
    terms=_depth,
)
def linear(graph: Graph, x: Value, weight: Value, bias: Value | None) -> Value:
    fits = x.rank >= 1 and weight.rank in (1, 2) and x.shape[-1] == weight.shape[-1]
    require(fits, f"cannot apply a weight of {list(weight.shape)} to {list(x.shape)}")
    rows, columns = math.prod(x.shape[:-1]), math.prod(weight.shape[:-1])
    transposed = weight.reshape((1, columns, x.shape[-1])).permute((0, 2, 1))
    product = matmul(graph, x.reshape((1, rows, x.shape[-1])), transposed)
    return add_bias(graph, product.reshape((*x.shape[:-1], *weight.shape[:-1])), bias)
