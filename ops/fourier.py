"""The discrete Fourier transform, at any length. Complex parts lie on the last axis."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import largest, varies
from wgtorch.ops.core.value import Value

FOURIER = "wgtorch.fourier.default"
RADIX = 32
"""Small factors share a pass up to this product."""
DIRECT = 256
"""The most terms that a pass adds up. Past it, three longer transforms are less work."""
LONGEST = 2**24


def in_torch(torch: Any, x: Any, dim: int, length: int, count: int, inverse: bool) -> Any:
    signal = torch.view_as_complex(x.contiguous().clone()) if x.shape[-1] == 2 else x[..., 0]
    if inverse:
        spectrum = torch.fft.ifft(signal, length, dim, "forward")
    else:
        spectrum = torch.fft.fft(signal, length, dim)
    return torch.view_as_real(spectrum.narrow(dim, 0, count).resolve_conj().contiguous())


@operator(
    FOURIER,
    "Tensor x, int dim, int length, int count, bool inverse",
    traits="relative homogeneous",
    terms=lambda x, dim, length, *others: length,
    reference=in_torch,
)
def fourier(graph: Graph, x: Value, dim: int, length: int, count: int, inverse: bool) -> Value:
    """The first `count` bins, unscaled, of `x` padded with zeros to `length`.

    The last axis of `x` holds a real part, and perhaps an imaginary one.
    """
    fits = x.is_float and 0 <= dim < x.rank - 1 and x.shape[-1] in (1, 2)
    require(fits, f"expected floats with dimension {dim} and then 1 or 2 parts: {list(x.shape)}")
    given = x.shape[dim]
    require(0 < given <= length and 0 < count <= length, f"{given} or {count} exceeds the length")
    require(length <= LONGEST, f"a transform may be at most {LONGEST} long")
    before, after = x.shape[:dim], x.shape[dim + 1 : -1]
    lines = x.reshape((math.prod(before), given, math.prod(after), x.shape[-1]))
    direct = largest(max(_radices(length))) <= DIRECT
    result = (_by_factors if direct else _by_convolution)(graph, lines, length, count, inverse)
    return result.reshape((*before, count, *after, 2))


def _radices(length: int) -> list[int]:
    """Factors of a length, as few as `RADIX` allows and as even as can be."""
    if varies(length):
        return [length]
    primes, rest = [], length
    for factor in range(2, math.isqrt(length) + 1):
        while rest % factor == 0:
            primes.append(factor)
            rest //= factor
    radices: list[int] = []
    while math.prod(radices) != length or not radices or max(radices) > max(RADIX, rest, *primes):
        radices = [1] * (len(radices) + 1)
        for prime in (rest, *reversed(primes)):
            radices[radices.index(min(radices))] *= prime
    return radices


def _by_factors(graph: Graph, x: Value, length: int, count: int, inverse: bool) -> Value:
    """Stockham's algorithm, with a pass for each factor."""
    roots = _launch(graph, "roots", {}, (length,), LENGTH=length, INVERSE=inverse)
    radices, done = _radices(length), 1
    for number, radix in enumerate(radices, 1):
        last = number == len(radices)
        shape = (x.shape[0], count if last else length, x.shape[2])
        sizes = {"LENGTH": length, "GIVEN": x.shape[1], "DONE": done, "SPAN": done * radix}
        sizes |= {"APART": length // radix, "STEP": length // (done * radix)}
        x = _launch(graph, "pass", {"x": x, "roots": roots}, shape, largest(radix), **sizes)
        done *= radix
    return x


def _by_convolution(graph: Graph, x: Value, length: int, count: int, inverse: bool) -> Value:
    """Bluestein's algorithm: any transform is a convolution with a chirp, at any longer length."""
    padded = 1 << (2 * largest(length) - 2).bit_length()
    sizes = {"LENGTH": length, "PADDED": padded, "INVERSE": inverse}
    chirp = _launch(graph, "chirp", {}, (1, padded, 1), 32, **sizes)

    def times(values: Value, factors: Value, conjugate: bool, scale: float = 1.0) -> Value:
        inputs = {"x": values, "factors": factors}
        return _launch(graph, "product", inputs, values.shape[:3], CONJUGATE=conjugate, SCALE=scale)

    signal, response = (
        _by_factors(graph, each, padded, padded, False) for each in (times(x, chirp, False), chirp)
    )
    product = times(signal, response, True, 1 / padded)
    return times(_by_factors(graph, product, padded, count, True), chirp, False)


def _launch(
    graph: Graph,
    step: str,
    inputs: Mapping[str, Value],
    shape: Sequence[int],
    trips: int = 0,
    /,
    **constants: Any,
) -> Value:
    kernel = each(step, "fourier.wgsl", (*shape, 2), trips, vector=True, step=step, **constants)
    return graph.launch("fourier", [kernel], inputs, (*shape, 2))
