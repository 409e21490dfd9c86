import collections
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import wgpu

import wgtorch
from tests.runtime.programs import Net, affine, long_chain, lookup, noise
from wgtorch import GpuTensor, Runner, WgtorchError
from wgtorch.runtime.gpu import faults, native
from wgtorch.runtime.gpu.device import open_device

X, Y = noise(2, 3), noise(2, 3, seed=1)


@pytest.fixture
def runner(device):
    with Runner(affine(), device) as opened:
        yield opened


def test_inputs_by_position_or_name(runner):
    for (result,) in (runner.run(X, Y), runner.run(X, y=Y), runner.run(y=Y, x=X)):
        np.testing.assert_array_equal(result, 2 * X + Y, strict=True)


@pytest.mark.parametrize(
    "given",
    [
        X.astype(np.float64),
        np.asfortranarray(X),
        X.astype(">f4"),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        X.tolist(),
    ],
    ids=["float64", "fortran", "big-endian", "strided", "reversed", "list"],
)
def test_arrays_in_any_form(runner, given):
    np.testing.assert_array_equal(runner.run(given, Y)[0], 2 * X + Y)


def test_float16_arrays_are_widened_on_the_gpu(device):
    x = np.array([1.5, -np.inf, np.nan, 65504, 6e-5 * 1.25], np.float16)
    with Runner(affine((5,)), device) as runner:
        for given in (x, x.astype(np.float32), x.astype(">f2"), x):
            (result,) = runner.run(given, np.ones(5, np.float32))
            np.testing.assert_array_equal(result, 2 * x.astype(np.float32) + 1)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, r"expected 2 inputs \(x \[2, 3\] float32, y .*got 1: 'y' missing"),
        ((X, Y, Y), {}, "expected 2 inputs .* got 3"),
        ((X,), {"z": Y}, "no input named 'z'"),
        ((X,), {"x": Y}, "both by position and by name"),
        ((X.T, Y), {}, r"'x' must have shape \[2, 3\], not \[3, 2\]"),
        ((X.astype(complex), Y), {}, "not complex128"),
        ((X.astype(np.uint8), Y), {}, "If these are pixels"),
        ((X.astype(float) * 1e300, Y), {}, "beyond float32"),
        (([[1], [1, 2]], Y), {}, "is not an array"),
    ],
)
def test_bad_inputs(runner, args, kwargs, message):
    with pytest.raises(WgtorchError, match=message):
        runner.run(*args, **kwargs)
    np.testing.assert_array_equal(runner.run(X, Y)[0], 2 * X + Y)


@pytest.mark.parametrize(
    ("shape", "hint"),
    [
        ((1, 4, 5, 3), r"NHWC\): use x.transpose\(0, 3, 1, 2\)\.$"),
        ((3, 4, 5), r"batch dimension is missing"),
        ((4, 5, 3), r"transpose\(2, 0, 1\)\. The batch dimension is missing"),
        ((2, 3, 4, 5), "batch size is fixed"),
    ],
)
def test_shape_hints(device, shape, hint):
    with Runner(affine((1, 3, 4, 5)), device) as runner, pytest.raises(WgtorchError, match=hint):
        runner.run(noise(*shape), noise(1, 3, 4, 5))


def test_integer_inputs_are_range_checked(device):
    with Runner(lookup(), device) as runner:
        for ids, message in ([0, 2**31], "32 bits"), ([0, 3], "range"), ([0.0, 1.0], "not float64"):
            with pytest.raises(WgtorchError, match=message):
                runner.run(np.array(ids))
        assert runner.run(np.array([2, 0], np.uint8))[0][:, 0].tolist() == [8, 0]


def test_results_outlive_later_runs_and_the_runner(runner):
    (first,) = runner.run(X, Y)
    runner.run(Y, X)
    runner.close()
    np.testing.assert_array_equal(first, 2 * X + Y)
    with pytest.raises(WgtorchError, match="closed"):
        runner.run(X, Y)


@pytest.mark.usefixtures("no_collector")
def test_a_runner_does_not_keep_the_callers_arrays_alive(device):
    def caller():
        x = X.copy()
        with Runner(affine(), device) as runner:
            (result,) = runner.run(x, Y)
        return weakref.ref(x), weakref.ref(result)

    assert [reference() is None for reference in caller()] == [True, True]


def test_runs_create_no_buffers(device, monkeypatch):
    with Runner(long_chain(), device) as runner:
        runner.run(noise(4, 4))
        monkeypatch.delattr(type(device.gpu), "create_buffer")
        np.testing.assert_array_equal(runner.run(noise(4, 4))[0], noise(4, 4) * 2**20)


def test_threads_share_a_runner(device):
    with Runner(long_chain(), device) as runner, ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: runner.run(np.full((4, 4), n, np.float32)), range(60))
        assert [result[0][3, 3] for result in results] == [n * 2**20 for n in range(60)]


def test_a_runner_says_what_to_pickle(runner):
    with pytest.raises(WgtorchError, match="send its Program"):
        pickle.dumps(runner)


@pytest.mark.parametrize("place", ["submit", "_await"])
def test_a_run_after_an_interrupted_one(device, monkeypatch, place):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with Runner(long_chain(), device) as runner:
        runner.run(noise(4, 4))
        with monkeypatch.context() as patch:
            patch.setattr(native, place, interrupt)
            with pytest.raises(KeyboardInterrupt):
                runner.run(noise(4, 4, seed=1))
        np.testing.assert_array_equal(runner.run(noise(4, 4))[0], noise(4, 4) * 2**20)


def test_programs_chain_on_the_gpu(runner, device):
    x, y = GpuTensor.from_numpy(X, device), GpuTensor.from_numpy(Y, device)
    (once,) = runner.submit(x, y)
    (twice,) = runner.submit(once, y=Y)
    np.testing.assert_array_equal(twice.numpy(), 2 * (2 * X + Y) + Y)
    with pytest.raises(WgtorchError, match="'z' was overwritten by a later run"):
        once.numpy()


def test_results_can_go_to_the_callers_tensors(runner, device):
    kept = GpuTensor.from_numpy(np.zeros((2, 3), np.float32), device)
    runner.submit(X, Y, out=[kept])
    runner.submit(Y, X)
    runner.close()
    np.testing.assert_array_equal(kept.numpy(), 2 * X + Y)


def test_a_fault_reaches_whoever_reads_the_end_of_the_chain(device):
    with Runner(lookup(), device) as first, Runner(affine((2, 4)), device) as second:
        (rows,) = first.submit(np.array([0, 7]))
        with pytest.raises(WgtorchError, match=r"aten\.embedding"):
            second.submit(rows, rows)[0].numpy()
        assert first.submit(np.array([0, 1]))[0].numpy()[1, 0] == 4


def test_a_fault_stays_with_its_own_run(device, monkeypatch):
    monkeypatch.setattr(faults, "SLOTS", 4)
    results = [GpuTensor.from_numpy(np.zeros((2, 4), np.float32), device) for _ in range(11)]
    with Runner(lookup(), device) as runner:
        for number, result in enumerate(results):
            runner.submit(np.array([1, 7 if number % 3 == 1 else 2]), out=[result])
        assert runner.run(np.array([0, 1]))[0][1, 0] == 4
        with pytest.raises(WgtorchError, match="out of range"):
            runner.wait()
        runner.wait()
        for number, result in [*enumerate(results)] * 2:
            if number % 3 == 1:
                with pytest.raises(WgtorchError, match="out of range"):
                    result.numpy()
            else:
                assert result.numpy()[1, 0] == 8


def test_out_must_hold_every_value_of_the_output(device):
    net = Net()
    with Runner(net.build([net.op("neg", net.input("x", (2,), "int32"))]), device) as runner:
        narrow, wide = (GpuTensor.from_numpy(np.zeros(2, kind), device) for kind in ("u1", "i8"))
        with pytest.raises(WgtorchError, match="must be int32, not uint8"):
            runner.submit(np.array([300, 1]), out=[narrow])
        assert runner.submit(np.array([300, 1]), out=[wide])[0].numpy().tolist() == [-300, -1]


def test_a_fault_outlives_the_runner(device):
    kept = GpuTensor.from_numpy(np.zeros((2, 4), np.float32), device)
    with Runner(lookup(), device) as runner:
        runner.submit(np.array([0, 7]), out=[kept])
    with pytest.raises(WgtorchError, match=r"aten\.embedding"):
        kept.numpy()


def test_the_callers_own_device_and_shader():
    gpu = open_device(backend="wgpu").gpu.adapter.request_device_sync()
    code = """@group(0) @binding(0) var<storage, read_write> x: array<f32>;
        @compute @workgroup_size(6) fn main(@builtin(local_invocation_index) i: u32) {
          x[i] = f32(i);
        }"""
    stage = {"module": gpu.create_shader_module(code=code)}
    pipeline = gpu.create_compute_pipeline(layout="auto", compute=stage)
    with Runner(affine(), gpu) as runner:
        x, _ = runner.inputs
        entries = [{"binding": 0, "resource": {"buffer": x.buffer}}]
        encoder = gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        layout = pipeline.get_bind_group_layout(0)
        compute.set_bind_group(0, gpu.create_bind_group(layout=layout, entries=entries))
        compute.dispatch_workgroups(1)
        compute.end()
        gpu.queue.submit([encoder.finish()])
        expected = 2 * np.arange(6, dtype=np.float32).reshape(2, 3) + Y
        np.testing.assert_array_equal(runner.submit(x, Y)[0].numpy(), expected)
        with pytest.raises(WgtorchError, match="another device"):
            runner.submit(GpuTensor.from_numpy(X), Y)


def test_unfit_gpu_tensors(runner, device):
    uncopyable = device.gpu.create_buffer(size=24, usage=wgpu.BufferUsage.STORAGE)
    for tensor, message in (
        (GpuTensor(uncopyable, (2, 3)), "COPY_SRC|CopySrc"),
        (GpuTensor.from_numpy(X.astype(np.int32), device), "must be float32, not int32"),
        (GpuTensor.from_numpy(X.T, device), "must have shape"),
    ):
        with pytest.raises(WgtorchError, match=message):
            runner.submit(tensor, Y)
    with pytest.raises(WgtorchError, match="takes 48 bytes"):
        GpuTensor(uncopyable, (4, 3))


def test_empty_and_scalar_ports(device):
    net = Net()
    empty, scalar = net.input("empty", (2, 0)), net.input("scalar", ())
    program = net.build([net.op("relu", empty), net.op("neg", scalar), empty])
    with Runner(program, device) as runner:
        results = runner.run(np.zeros((2, 0), np.float16), 3.0)
        assert [(r.shape, r.sum()) for r in results] == [((2, 0), 0), ((), -3), ((2, 0), 0)]
        assert runner.submit(np.zeros((2, 0)), 1.0)[0].numpy().shape == (2, 0)


def test_called_as_the_module_is(device):
    Pair = collections.namedtuple("Pair", "low high")

    def model(batch, pair, scale=2, *, shift):
        return {"sum": (batch["a"] - batch["b"]) * scale + shift, "gap": pair.high - pair.low}

    a, b, c = torch.randn(3, 4)
    program = wgtorch.export(model, ({"a": a, "b": b}, Pair(a, c)), kwargs={"shift": c})
    with Runner(program, device) as runner:
        result = runner({"b": a, "a": c}, Pair(b, a), shift=b)
        torch.testing.assert_close(result, model({"b": a, "a": c}, Pair(b, a), shift=b))
        with pytest.raises(WgtorchError, match="argument 'scale' is a int"):
            runner({"a": a, "b": b}, Pair(a, c), scale=3, shift=c)


def test_adapter_choice(device):
    assert open_device(device.name[:5].upper(), strict=True) is device
    with pytest.raises(WgtorchError, match=r"no adapter matches 'abacus'\. There are: "):
        open_device("abacus")


GOOD, BAD, ZEROS = np.array([0, 1]), np.array([0, 7]), np.zeros((2, 4), np.float32)


@pytest.fixture
def chained(device):
    with Runner(lookup(), device) as first, Runner(affine((2, 4)), device) as second:
        yield first, second


def test_a_fault_follows_a_buffer_through_any_tensor(chained):
    first, second = chained
    first.submit(BAD, out=second.inputs[:1])
    (result,) = second.submit(*second.inputs)
    for tensor in (result, GpuTensor(result.buffer, (8,)), second.inputs[0]):
        with pytest.raises(WgtorchError, match="out of range"):
            tensor.numpy()
    with pytest.raises(WgtorchError, match="out of range"):
        second.submit(*second.inputs)[0].numpy()


def test_a_fault_stays_with_an_input_that_was_copied_in(chained):
    first, second = chained
    second.submit(first.submit(BAD)[0], ZEROS)
    with pytest.raises(WgtorchError, match="out of range"):
        second.submit(*second.inputs)[0].numpy()


@pytest.mark.parametrize("way", ["run", "submit", "trace", "copy", "out", "write"])
def test_a_fault_goes_when_its_input_is_overwritten(chained, device, way):
    first, second = chained
    x, y = second.inputs
    rows = np.arange(8, dtype=np.float32).reshape(2, 4)
    first.submit(BAD, out=[x])
    if way == "write":
        with pytest.raises(WgtorchError, match="out of range"):
            second.submit(x, y)[0].numpy()
    {
        "run": lambda: second.run(rows, ZEROS),
        "submit": lambda: second.submit(rows, y),
        "trace": lambda: list(second.trace(rows, ZEROS)),
        "copy": lambda: second.submit(GpuTensor.from_numpy(rows, device), y),
        "out": lambda: first.submit(GOOD, out=[x]),
        "write": lambda: device.gpu.queue.write_buffer(x.buffer, 0, rows),
    }[way]()
    np.testing.assert_array_equal(second.submit(x, y)[0].numpy(), 2 * rows)


def test_a_fault_outlives_a_runner_that_was_dropped(device):
    kept = GpuTensor.from_numpy(ZEROS, device)
    Runner(lookup(), device).submit(BAD, out=[kept])
    Runner(affine(), device).close()
    with pytest.raises(WgtorchError, match="out of range"):
        kept.numpy()


@pytest.mark.usefixtures("no_collector")
def test_a_closed_runner_holds_no_input_or_output(runner):
    runner.run(X, Y)
    buffers = [weakref.ref(tensor.buffer) for tensor in (*runner.inputs, *runner.submit(X, Y))]
    runner.close()
    assert [buffer() for buffer in buffers] == [None] * 3


def test_numpy_reads_a_gpu_tensor(runner):
    (result,) = runner.submit(X, Y)
    np.testing.assert_array_equal(np.asarray(result), 2 * X + Y, strict=True)
    assert np.array(result, np.float64).dtype == np.float64
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(result, copy=False)


def test_fixed_arguments_must_be_as_they_were(device):
    def model(x, steps, extra, scale=2, bias=None, kind=torch.float32, *, limit=9.0):
        y = (x * sum(steps) + extra["y"] * extra["by"]).to(kind) * (scale or 1)
        return (y + (bias or 0)).clamp(max=limit or 100)

    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    extra = {"y": y, "by": 3}
    with Runner(wgtorch.export(model, (x, [1, 2], extra)), device) as runner:
        for result in (
            runner(x, {"y": y}),
            runner(x, (1, 2), extra, 2, None, torch.float32, limit=9.0),
            runner(extra=extra, x=x, bias=None, scale=2, steps=[1, 2]),
        ):
            torch.testing.assert_close(result, model(x, [1, 2], extra))
        for changed in (
            *({"steps": steps} for steps in ([1], [], [1, 2, None], [2, 1], None, 3)),
            *({"extra": {"y": y, **rest}} for rest in ({"by": None}, {"by": []}, {"more": None})),
            *({name: None} for name in ("scale", "kind", "limit")),
            {"kind": torch.int32},
            {"bias": 1},
            {"bias": []},
        ):
            with pytest.raises(WgtorchError, match=f"argument '{next(iter(changed))}'.* fixed"):
                runner(**{"x": x, "extra": extra} | changed)
        with pytest.raises(WgtorchError, match=r"argument 3 .* fixed at 2"):
            runner(x, [1, 2], extra, None)


def test_inputs_in_a_dict(runner):
    for result in (
        runner.run({"y": Y, "x": X})[0],
        runner.run(collections.UserDict(x=X), y=Y)[0],
        runner.submit({"x": X, "y": Y})[0].numpy(),
    ):
        np.testing.assert_array_equal(result, 2 * X + Y)
    with pytest.raises(WgtorchError, match="'y' was given both"):
        runner.run({"x": X, "y": Y}, y=X)


def test_a_tokenizers_entry_is_ignored_only_if_it_says_nothing(device):
    net = Net()
    program = net.build([net.op("neg", net.input("input_ids", (1, 2), "int64"))])
    ids = torch.tensor([[4, 5]])
    encoded = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    with Runner(program, device) as runner:
        assert runner(**encoded, offset_mapping=ids).tolist() == [[-4, -5]]
        assert runner.run(encoded)[0].tolist() == [[-4, -5]]
        for more, message in (
            ({"attention_mask": ids - 4}, "padding"),
            ({"token_type_ids": ids - 4}, "second segment"),
            ({"atention_mask": ids * 0 + 1}, "no input named 'atention_mask'"),
            ({"position_ids": ids * 0}, "no input named 'position_ids'"),
        ):
            with pytest.raises(WgtorchError, match=message):
                runner(**encoded | more)
    program = wgtorch.export(lambda input_ids, token_type_ids=None: -input_ids, (ids,))
    with Runner(program, device) as runner, pytest.warns(UserWarning, match="exported without"):
        runner(**encoded)


def test_a_large_result_is_reused_only_once_every_view_of_it_is_gone(device):
    net = Net()
    program = net.build([net.op("neg", net.input("x", (3, 2**18 + 1)))])
    x = np.arange(3 * (2**18 + 1), dtype=np.float32).reshape(3, -1)
    with Runner(program, device) as runner:
        kept = runner.run(x)[0][1:].T[::2]
        dropped = runner.run(2 * x)[0].ctypes.data
        (last,) = runner.run(3 * x)
    assert last.ctypes.data == dropped
    np.testing.assert_array_equal(last, -3 * x)
    np.testing.assert_array_equal(kept, -x[1:].T[::2])
