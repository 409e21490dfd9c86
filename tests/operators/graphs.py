"""Random small programs, grown call by call beside their values in float64."""

import math

import numpy as np

from tests.operators.variable import size
from wgtorch.errors import WgtorchError
from wgtorch.ops.core.sizes import largest, smallest, varies
from wgtorch.ops.core.value import broadcast_shape
from wgtorch.program.builder import Builder, Ref
from wgtorch.reference.evaluation import evaluate

CHANNELS = [1, 2, 3, 4, 4, 5, 8, 8, 12, 16, 17, 32]
MAX_ELEMENTS = 40_000


class RandomGraph:
    """Every step is continuous in its operands, so rounding cannot tip a result over."""

    def __init__(self, seed, precision="float32"):
        self.random, self.precision = np.random.default_rng(seed), precision
        self.builder, self.inputs, self.values, self.log = Builder(), [], {}, []
        self.pool = [self.fresh(self.image_shape(), constant=False)]
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("step_")]
        steps += [self.step_convolution, self.step_binary, self.step_unary, self.step_cat] * 2
        for _ in range(self.between(3, 14)):
            self.grow(self.choose(steps))
        self.outputs = [self.pool[-1], *(self.choose(self.pool) for _ in range(self.between(0, 3)))]
        self.program = self.builder.build(self.outputs)

    @property
    def expected(self):
        return [self.values[ref.index] for ref in self.outputs]

    def __str__(self):
        return "\n".join([*self.log, f"outputs {[ref.index for ref in self.outputs]}"])

    def grow(self, step):
        # Mostly a chain, which is what fuses; sometimes a branch, which gives several readers.
        x = self.pool[-1] if self.chance(0.6) else self.choose(self.pool)
        try:
            results = step(x)
        except WgtorchError:
            return  # The step drew arguments that do not fit this tensor.
        for ref in results if isinstance(results, tuple) else [results]:
            count = math.prod(ref.shape) if ref is not None and ref.shape else 0
            if smallest(count) > 0 and largest(count) <= MAX_ELEMENTS:
                self.pool.append(ref)

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def choose(self, items):
        return items[self.between(0, len(items) - 1)]

    def chance(self, probability):
        return bool(self.random.random() < probability)

    def axis(self, x):
        return self.between(-len(x.shape), len(x.shape) - 1)

    def image_shape(self):
        sides = [self.choose([1, 3, 4, 7, 8, 9, 16, 19]) for _ in range(2)]
        return (self.choose([1, 1, 2, 3]), self.choose(CHANNELS), *sides)

    def fresh(self, shape, scale=1.0, constant=None):
        return self.hold(self.random.normal(0, scale, shape).astype(self.precision), constant)

    def hold(self, array, constant=None):
        if self.chance(0.75) if constant is None else constant:
            ref = self.builder.constant(array)
        else:
            ref = self.builder.input(f"x{len(self.inputs)}", array.shape, array.dtype)
            self.inputs.append(array)
        self.values[ref.index] = array
        return ref

    def like(self, fits, shape):
        """An earlier value whose shape fits, or else a new tensor of this shape."""
        earlier = [ref for ref in self.pool if fits(ref.shape)]
        return self.choose(earlier) if earlier and self.chance(0.7) else self.fresh(shape)

    def call(self, name, *arguments):
        def mapped(argument, function):
            if isinstance(argument, list | tuple):
                return [mapped(item, function) for item in argument]
            return function(argument) if isinstance(argument, Ref) else argument

        name = name if name.startswith("et_vk") else f"aten.{name}"
        name = name if name.count(".") == 2 else f"{name}.default"
        result = self.builder.call(name, *arguments)
        refs = result if isinstance(result, tuple) else (result,)
        self.record(name, refs, lambda: mapped(arguments, lambda ref: self.values[ref.index]))
        shown = mapped([refs, arguments], lambda ref: f"%{ref.index}{list(ref.shape)}")
        self.log.append(f"{shown[0]} = {name}{shown[1]}".replace("'", ""))
        return result

    def record(self, name, refs, arguments):
        arrays = evaluate(name, arguments())
        self.values.update((ref.index, array) for ref, array in zip(refs, arrays, strict=True))

    def as_image(self, x):
        shape = (1, 1, 1, *x.shape)
        return x if len(x.shape) == 4 else self.call("view_copy", x, [-1, *shape[-3:]])

    def pair(self, low, high):
        first = self.between(low, high)
        return [first, first if self.chance(0.7) else self.between(low, high)]

    def step_convolution(self, x):
        x, kernel, transposed = self.as_image(x), self.pair(1, 3), self.chance(0.15)
        channels = x.shape[1]
        groups = self.choose([1, 1, 1, channels, math.gcd(channels, 2)])
        made = groups * (self.choose(CHANNELS) if groups <= 2 else self.choose([1, 1, 2]))
        sizes = (channels, made // groups) if transposed else (made, channels // groups)
        scale = max(channels // groups * math.prod(kernel), 1) ** -0.5
        weight = self.fresh((*sizes, *kernel), scale, self.chance(0.9))
        bias = self.fresh((made,), constant=self.chance(0.9)) if self.chance(0.6) else None
        padding = [n // 2 for n in kernel] if self.chance(0.6) else self.pair(0, 2)
        stride, dilation = (self.pair(1, 2) if self.chance(0.3) else [1, 1] for _ in range(2))
        arguments = (x, weight, bias, stride, padding, dilation, transposed, [0, 0], groups)
        if not transposed and self.chance(0.3):
            return self.call("et_vk.conv_with_clamp", *arguments, 0, self.choose([None, 1.5]))
        return self.call("convolution", *arguments)

    def step_padded_convolution(self, x):
        return self.step_convolution(self.step_pad(self.as_image(x)))

    def step_normalised_convolution(self, x):
        return self.step_batch_norm(self.step_convolution(x))

    def step_batch_norm(self, x):
        x = self.as_image(x)
        vectors = [self.fresh(x.shape[1:2], constant=self.chance(0.95)) for _ in range(3)]
        spread = self.hold(self.random.uniform(0.5, 2, x.shape[1]).astype(self.precision), True)
        return self.call("_native_batch_norm_legit_no_training", x, *vectors, spread, 0.1, 1e-3)[0]

    def step_pad(self, x):
        if self.chance(0.2):
            name = self.choose(["reflection_pad2d", "replication_pad2d"])
            return self.call(name, self.as_image(x), self.pair(0, 2) + self.pair(0, 2))
        least = self.choose([0, 0, -1])
        amounts = [self.between(least, 2) for _ in range(2 * self.choose([1, 2, 2, 3]))]
        return self.call("constant_pad_nd", x, amounts, self.choose([0, 0, 0.5]))

    def step_pool(self, x):
        window = (self.as_image(x), self.pair(2, 3), self.pair(1, 2), self.pair(0, 1))
        if self.chance(0.5):
            return self.call("max_pool2d_with_indices", *window, [1, 1], self.chance(0.3))[0]
        if self.chance(0.3):
            return self.call("_adaptive_avg_pool2d", window[0], self.pair(1, 5))
        return self.call("avg_pool2d", *window, self.chance(0.3), self.chance(0.5))

    def step_resize(self, x):
        if self.chance(0.5):
            return self.call("upsample_nearest2d.vec", self.as_image(x), None, self.pair(1, 2))
        size, corners = self.pair(1, 16), self.chance(0.5)
        return self.call("upsample_bilinear2d.vec", self.as_image(x), size, corners, None)

    def step_unary(self, x):
        if self.chance(0.2):
            return self.call("mul.Tensor", x, self.call("sigmoid", x))
        if self.chance(0.2):
            return self.call("clamp", x, self.choose([None, 0, -0.5]), self.choose([1, 6]))
        return self.call(self.choose(["relu", "tanh", "hardswish", "gelu", "neg", "clone"]), x)

    def step_binary(self, x):
        def fits(shape):
            return all(
                a == b or 1 in (a, b) for a, b in zip(shape[::-1], x.shape[::-1], strict=False)
            )

        shape = [n if self.chance(0.6) else 1 for n in x.shape][self.between(0, 1) :]
        operands = [x, self.like(fits, shape)][:: self.choose([1, -1])]
        if largest(math.prod(broadcast_shape(*(ref.shape for ref in operands)))) > MAX_ELEMENTS:
            return None
        name = self.choose(["add.Tensor", "add.Tensor", "sub.Tensor", "mul.Tensor", "maximum"])
        return self.call(name, *operands)

    def step_cat(self, x):
        axis = 1 if len(x.shape) == 4 and self.chance(0.6) else self.axis(x) % len(x.shape)
        before, after = x.shape[:axis], x.shape[axis + 1 :]

        def fits(shape):
            return len(shape) == len(x.shape) and (shape[:axis], shape[axis + 1 :]) == (
                before,
                after,
            )

        shapes = [(*before, self.choose([1, 3, 4, 8]), *after) for _ in range(self.between(1, 3))]
        pieces = [self.like(fits, shape) for shape in shapes]
        pieces.insert(self.between(0, len(pieces)), x)
        return self.call("cat", pieces, axis)

    def step_split(self, x):
        axis = self.axis(x)
        first = self.choose([x.shape[axis] // 2, self.between(0, smallest(x.shape[axis]))])
        return self.call("split_with_sizes_copy", x, [first, x.shape[axis] - first], axis)

    def step_slice(self, x):
        axis, start = self.axis(x), self.between(0, 4)
        bounds = (axis, start, start + self.between(1, 12), self.choose([1, 1, 2]))
        part = self.call("slice_copy.Tensor", x, *bounds)
        if self.chance(0.3):
            return self.call("slice_scatter", x, self.call("tanh", part), *bounds)
        return part

    def step_permute(self, x):
        if self.chance(0.2):
            return self.call("flip", x, [self.axis(x)])
        return self.call("permute_copy", x, self.random.permutation(len(x.shape)).tolist())

    def step_reshape(self, x):
        rest, shape = math.prod(x.shape), []
        for length in x.shape[: self.between(0, 2)] + tuple(self.pair(2, 8)):
            shape.append(math.gcd(rest, length))
            rest //= shape[-1]
        return self.call("view_copy", x, [*shape, rest][:: self.choose([1, -1])])

    def step_repeat(self, x):
        return self.call("repeat", x, [self.choose([1, 1, 2]) for _ in x.shape])

    def step_select(self, x):
        axis = self.axis(x)
        index = self.hold(self.random.integers(0, smallest(x.shape[axis]), self.between(1, 8)))
        return self.call("index_select", x, axis, index)

    def step_reduce(self, x):
        axes = sorted({self.axis(x) % len(x.shape) for _ in range(self.between(1, 2))})
        return self.call(self.choose(["mean.dim", "amax", "amin"]), x, axes, self.chance(0.7))

    def step_softmax(self, x):
        return self.call(self.choose(["_softmax", "_log_softmax"]), x, self.axis(x), False)

    def step_layer_norm(self, x):
        weight, bias = (self.fresh(x.shape[-1:]) for _ in range(2))
        return self.call("native_layer_norm", x, x.shape[-1:], weight, bias, 0.1)[0]

    def step_linear(self, x):
        made, depth = self.choose(CHANNELS), x.shape[-1]
        bias = self.fresh((made,)) if self.chance(0.5) else None
        return self.call("linear", x, self.fresh((made, depth), depth**-0.5), bias)

    def step_attention(self, x):
        """As models spell it, with the variations that a fused kernel must notice."""
        x = self.call("view_copy", self.call("tanh", x), [-1, *(1, *x.shape)[-2:]])
        batch, rows, depth = x.shape
        if largest(batch * rows * rows) > MAX_ELEMENTS:
            return None
        keys = self.like(lambda shape: shape == x.shape, x.shape)
        scores = self.call("bmm", x, self.call("permute_copy", keys, [0, 2, 1]))
        scores = self.call(self.choose(["mul.Tensor", "div.Tensor"]), scores, 1.5)
        scores = self.call("mul.Tensor", scores, depth**-0.5) if self.chance(0.5) else scores
        if self.chance(0.4):
            scores = self.call("add.Tensor", scores, self.fresh((self.choose([1, rows]), rows)))
        weights = self.call("_softmax", scores, self.choose([-1, -1, -1, 1]), False)
        self.pool += [self.choose([scores, weights])] * self.chance(0.2)
        return self.call("bmm", weights, self.fresh((batch, rows, self.choose(CHANNELS))))


class VariableGraph(RandomGraph):
    """The batch and the sides may vary. `draw` gives inputs, and there are no values beside it."""

    def image_shape(self):
        height, width = size("height", self.choose([1, 1, 3, 5]), 21), size("width", 3, 13)
        sides = self.choose([(height, width), (height, height), (4 * width, 7), (8, height)])
        return (self.choose([1, 2, size("batch", 1, 3)]), self.choose(CHANNELS), *sides)

    def fresh(self, shape, scale=1.0, constant=None):
        if not varies(*shape):
            return super().fresh(shape, scale, constant)
        self.inputs.append(scale)
        return self.builder.input(f"x{len(self.inputs) - 1}", shape, self.precision)

    def record(self, name, refs, arguments):
        pass

    def draw(self, fixed):
        """Inputs for the program once it is specialised."""
        return [
            each
            if isinstance(each, np.ndarray)
            else self.random.normal(0, each, shape).astype(self.precision)
            for each, shape in zip(self.inputs, fixed.input_shapes.values(), strict=True)
        ]

    def step_reshape(self, x):
        axis = self.between(0, len(x.shape) - 1)
        before, (length, *after) = x.shape[:axis], x.shape[axis:]
        if self.chance(0.6):
            return self.call("view_copy", x, [*before, -1, *after[1:]])
        return self.call(
            "view_copy", x, [*before, *[2, length // 2][:: self.choose([1, -1])], *after]
        )

    def step_positions(self, x):
        counted = self.builder.call("aten.arange.default", x.shape[-1], dtype="float32")
        return self.call("add.Tensor", x, self.call("div.Tensor", counted, x.shape[-1]))

    def step_running_sum(self, x):
        return self.call("cumsum", self.call("tanh", x), self.axis(x))
