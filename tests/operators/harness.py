"""Table-driven operator tests: one call, run on WebGPU and compared with ATen in float64.

Each module in `cases/` has a list `CASES`. `all_cases` gathers them, and `plans` gives every
shader that they generate.
"""

import dataclasses
import functools
import importlib
import pkgutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wgtorch.ops.core.target import Target
from wgtorch.program.builder import Builder
from wgtorch.reference.evaluation import evaluate
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.gpu.runner import Runner

NAMESPACES = ("aten.", "et_vk.", "dim_order_ops.", "wgtorch.", "torchvision.")
PRECISIONS = ("float32", "float16")
TOLERANCE = {"float32": 1e-5, "float16": 1.5e-3}


@dataclass(frozen=True, eq=False)
class Tensor:
    """An argument. `order` lays an input out in memory with its axes in that order."""

    shape: tuple
    dtype: str
    fill: object
    constant: bool = False
    order: tuple | None = None
    name: str | None = None

    def array(self, random, precision):
        dtype = precision if self.dtype == "float32" else self.dtype
        with np.errstate(over="ignore"):
            return np.asarray(self.fill(random, self.shape)).astype(dtype).reshape(self.shape)

    def __repr__(self):
        dtype = "" if self.dtype == "float32" else self.dtype
        return self.name or f"{'C' if self.constant else 'T'}{dtype}{list(self.shape)}"


def floats(*shape, scale=1.0, mean=0.0, **options):
    """Normally distributed floats. Options are `constant` and `order`."""
    return Tensor(
        shape, "float32", lambda random, size: random.normal(mean, scale, size), **options
    )


def weights(*shape, **options):
    return floats(*shape, constant=True, **options)


def image(*shape, **options):
    """Floats that lie channels-last, as they do after a convolution."""
    return floats(*shape, order=(0, *range(2, len(shape)), 1), **options)


def integers(*shape, low=-9, high=10, dtype="int64", **options):
    return Tensor(shape, dtype, lambda random, size: random.integers(low, high, size), **options)


def bools(*shape, **options):
    return integers(*shape, low=0, high=2, dtype="bool", **options)


def given(values, dtype=None, **options):
    """Exactly these values."""
    array = np.asarray(values)
    dtype = dtype or ("float32" if array.dtype.kind == "f" else array.dtype.name)
    return Tensor(array.shape, dtype, lambda random, size: array, **options)


class Case:
    """One call. The `aten.` before a name, and a `.default` after it, may be left off.

    A float is right within `TOLERANCE * (|expected| + floor * rms(expected))`, so `floor=0` asks
    for relative accuracy everywhere. `dtype` declares the first result's. `results` picks the
    results to compare, and `precisions` the storage types that the case makes sense in.
    A software adapter compiles slowly, so there only a slow run tries the candidates that no device
    would choose. Without `every_kernel`, they are left out where lengths vary.
    """

    def __init__(
        self,
        name,
        *arguments,
        dtype=None,
        floor=1.0,
        results=None,
        precisions=PRECISIONS,
        every_kernel=True,
    ):
        name = name if name.startswith(NAMESPACES) else f"aten.{name}"
        self.name = name if name.count(".") == 2 else f"{name}.default"
        self.arguments, self.dtype, self.floor = arguments, dtype, floor
        self.results, self.precisions, self.every_kernel = results, precisions, every_kernel

    def __repr__(self):
        arguments = ",".join(map(repr, self.arguments)).replace(" ", "")
        return f"{self.name}({arguments}){self.dtype or ''}"

    def build(self, precision="float32"):
        """The program, its inputs, and the call's arguments with arrays for tensors."""
        random = np.random.default_rng(zlib.crc32(repr(self).encode()))
        builder, inputs = Builder(), []

        def realise(argument):
            if isinstance(argument, list):
                pairs = [realise(item) for item in argument]
                return [ref for ref, _ in pairs], [array for _, array in pairs]
            if not isinstance(argument, Tensor):
                return argument, argument
            array = argument.array(random, precision)
            if argument.constant:
                return builder.constant(array), array
            inputs.append(array.transpose(argument.order) if argument.order else array)
            ref = builder.input(f"x{len(inputs)}", inputs[-1].shape, array.dtype)
            if argument.order:
                ref = builder.call("aten.permute_copy.default", ref, [*np.argsort(argument.order)])
            return ref, array

        refs, arrays = realise(list(self.arguments))
        result = builder.call(self.name, *refs, dtype=self.dtype)
        results = self._chosen(result if isinstance(result, tuple) else [result])
        return builder.build(results), inputs, arrays

    def expected(self, arrays):
        return self._chosen(evaluate(self.name, arrays, self.dtype))

    def check(self, device, precision="float32", slow=False):
        """Run with kernel candidates in turn, and compare each result with torch's."""
        program, inputs, arrays = self.build(precision)
        expected = self.expected(arrays)
        choose = kernel_choices if slow or not device.software else default_choices
        for choices in choose(program, device.target):
            with Runner(program, device, choices=choices) as runner:
                actual = runner.run(*inputs)
            for index, got, wanted in zip(program.output_ids, actual, expected, strict=True):
                half = program.tensor(index).dtype == "float16"
                storage = "float16" if half else "float32"
                assert_close(got, wanted, storage, self.floor, f"{self} with {choices}")

    def _chosen(self, results):
        return list(results) if self.results is None else [results[n] for n in self.results]


def assert_close(actual, expected, precision="float32", floor=1.0, label=""):
    """Integers, bools, NaN and infinities must be exact, and other floats within tolerance."""
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, label, strict=True)
        return
    assert (actual.shape, actual.dtype.kind) == (expected.shape, "f"), label
    with np.errstate(over="ignore"):
        stored = expected.astype(precision)
        # A result may stay in f32 on its way out, or on a device without shader-f16.
        overflows = np.isinf(stored) & np.isinf(actual)
    expected = np.where(overflows, stored, expected).astype(np.float64)
    finite = expected[np.isfinite(expected)]
    scale = floor * np.sqrt(np.mean(finite**2)) if finite.size and floor else 0
    # Drivers may flush what is below the smallest normal f32.
    least = max(float(np.finfo(precision).smallest_subnormal), 2e-38)
    tolerance = TOLERANCE[precision]
    np.testing.assert_allclose(
        actual, expected, tolerance, tolerance * scale + least, err_msg=label
    )


def kernel_choices(program, target):
    """The default choice of kernels, then one that forces each other candidate."""
    others = {
        (dispatch.family, name): None
        for dispatch in compile_program(program, target).dispatches
        for name in dispatch.candidates
        if name != dispatch.kernel
    }
    return [{}, *({family: name} for family, name in others)]


def default_choices(program, target):
    """The default choice of kernels, then a real GPU's if that differs."""
    own, hardware = (
        {d.family: d.kernel for d in compile_program(program, each).dispatches if d.candidates}
        for each in (target, dataclasses.replace(target, software=False))
    )
    return [{}] if own == hardware else [{}, hardware]


@functools.cache
def all_cases():
    folder = Path(__file__).with_name("cases")
    names = sorted(module.name for module in pkgutil.iter_modules([str(folder)]))
    modules = [importlib.import_module(f"tests.operators.cases.{name}") for name in names]
    return [case for module in modules for case in module.CASES]


def plans(target=None, precision="float32"):
    """Each case with its Plan, once for every kernel candidate. This needs no GPU."""
    target = target or Target()
    for case in all_cases():
        if precision in case.precisions:
            program, _, _ = case.build(precision)
            for choices in kernel_choices(program, target):
                yield case, compile_program(program, dataclasses.replace(target, choices=choices))
