"""What would abort or hang an interpreter, each tried in one of its own."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from wgtorch.runtime.gpu import patches

PRELUDE = """
import gc, os, signal, sys, threading, warnings
import numpy as np, wgpu
from wgtorch import Builder, GpuTensor, Runner, WgtorchError, open_device
from wgtorch.runtime.gpu import native

warnings.simplefilter("ignore")

def chain(size=4, count=20):
    builder = Builder()
    x, one = builder.input("x", (size, 4)), builder.constant(np.eye(4, dtype="float32"))
    for _ in range(count):
        x = builder.call("aten.mm.default", x, one)
    return builder.build([x])

def like_a_gpu():
    open_device().software = False  # So that command buffers are encoded ahead.
    native._queue(open_device().gpu).software = False  # And waits do not block.

def refused(action):
    try:
        action()
    except WgtorchError as error:
        return str(error)
    raise AssertionError("no error")

def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6

x = np.arange(16, dtype="float32").reshape(4, 4)
"""

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, /proc or the Vulkan loader")


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        capture_output=True,
        text=True,
        timeout=120,
        env={**os.environ, **environment},
        cwd=Path(__file__).parents[2],
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_closed_and_destroyed_things():
    output = run("""
        runner = Runner(chain())
        (result,), (own,) = runner.submit(x), runner.inputs
        steps = runner.trace(x)
        next(steps)
        runner.close(), runner.close()
        for action in (result.numpy, own.numpy, runner.wait, lambda: next(steps)):
            print(refused(action))
        other, gone = Runner(chain()), GpuTensor.from_numpy(x)
        gone.buffer.destroy()
        for action in (gone.numpy, lambda: other.submit(gone), lambda: other.submit(x, out=[gone])):
            assert "destroyed" in refused(action)
        assert (other.run(x)[0] == x).all() and "torch" not in sys.modules
        other.submit(x)  # Still running, and never closed, when the process ends.
    """)
    assert output.count("closed") == 4


def test_a_runners_buffers_cannot_be_destroyed_under_it():
    assert "close the Runner" in run("""
        like_a_gpu()
        runner = Runner(chain())
        [(runner.run(x), runner.submit(x)) for _ in range(3)]
        print(refused(runner.inputs[0].buffer.destroy))
        assert (runner.run(x)[0] == x).all() and (runner.submit(x)[0].numpy() == x).all()
    """)


@linux
def test_fork():
    output = run("""
        like_a_gpu()
        runner = Runner(chain())
        [runner.run(x) for _ in range(4)]
        gpu = open_device(backend="wgpu").gpu.adapter.request_device_sync()
        Runner(chain(65_536), gpu).submit(np.zeros((65_536, 4)))  # Releasing it would wait.
        if os.fork() == 0:
            signal.alarm(30)
            [each.__del__() for each in gc.get_objects() if isinstance(each, wgpu.GPUObjectBase)]
            print(refused(lambda: runner.run(x)), refused(lambda: Runner(chain())))
            runner.close()
            del runner
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
        assert (runner.run(x)[0] == x).all()
    """)
    assert output.count("'spawn'") == 2


@linux
def test_ctrl_c_at_any_moment():
    run("""
        like_a_gpu()
        runner = Runner(chain())
        runner.run(x)
        def interrupt(*_):
            global waiting
            waiting = False
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = lambda report: None  # Python drops a signal that lands in a __del__.
        for trial in range(600):
            try:
                waiting = True
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + trial * 4e-6)
                while waiting:
                    runner.run(x) if trial % 2 else runner.submit(x)[0].numpy()
            except KeyboardInterrupt:
                pass
            assert (runner.run(x + trial)[0] == x + trial).all()
        runner.close()
    """)


def test_ctrl_c_while_cffi_parses_a_type():
    interruptions = run("""
        def interrupt(frame, event, function):
            global calls
            if event == "c_return" and frame.f_code.co_name == "_parse":
                calls += 1
                if calls == moment:
                    raise KeyboardInterrupt
        for moment in range(1, 100):
            calls = 0
            sys.setprofile(interrupt)
            try:
                native.backends.WGPU.ffi.typeof(f"WGPULimits[{moment}]")
                break
            except KeyboardInterrupt:
                sys.setprofile(None)
        sys.setprofile(None)
        other = threading.Thread(target=lambda: Runner(chain()).run(x), daemon=True)
        other.start()
        other.join(60)
        assert not other.is_alive()
        print(moment - 1)
    """)
    assert 5 < int(interruptions) < 98


OWN_USE_OF_WGPU = """
import gc, os, weakref, cffi.cparser, wgpu
lock, environment = cffi.cparser.lock, dict(os.environ)
{first}
print(cffi.cparser.lock is lock, dict(os.environ) == environment)
os.environ.setdefault("XDG_RUNTIME_DIR", "/tmp")  # Or Mesa complains.
print([a.summary for a in wgpu.gpu.enumerate_adapters_sync() if "OpenGL" not in a.summary])
gpu = wgpu.gpu.request_adapter_sync().request_device_sync()
buffer = gpu.create_buffer_with_data(data=bytes(range(64)), usage="COPY_SRC")
{then}
print(sorted(vars(gpu)), sorted(vars(buffer)), bytes(gpu.queue.read_buffer(buffer)))
print(type(buffer).__del__.__module__, buffer.destroy.__module__, buffer.destroy())
buffer = weakref.ref(buffer)
gc.collect()
print(buffer())
"""


def test_the_callers_own_wgpu_is_as_without_wgtorch():
    plain = OWN_USE_OF_WGPU.format(first="", then="")
    expected = subprocess.run([sys.executable, "-c", plain], capture_output=True, check=True)
    first = "Runner(chain()).run(x)"
    then = "Runner(chain(), gpu).submit(GpuTensor(buffer, (4, 4)))[0].numpy()"
    assert run(OWN_USE_OF_WGPU.format(first=first, then=then)) == expected.stdout.decode()


def test_triton_can_be_imported_once_a_device_is_open():
    if not importlib.util.find_spec("triton"):
        pytest.skip("triton is not installed")
    run("Runner(chain(count=1)).run(x); import triton")


def test_a_thread_that_outlives_the_main_one():
    assert "120" in run("""
        def late():
            threading.main_thread().join()
            print(Runner(chain()).run(x.astype("float16"))[0].sum())
        threading.Thread(target=late).start()
    """)


@linux
def test_out_of_memory(device):
    if not device.software:
        pytest.skip("only a software adapter's memory counts against the address space")
    assert "memory" in run("""
        import resource
        small = Runner(chain())
        small.run(x)
        builder = Builder()
        large = builder.build([builder.input(f"x{n}", (30_000_000,)) for n in range(8)])
        used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, -1))
        print(refused(lambda: Runner(large)))
        assert (small.run(x)[0] == x).all()
    """)


@linux
def test_a_driver_starts_with_a_runtime_folder_that_it_can_write(monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    with patches.quiet_without_a_desktop():
        assert os.path.isdir(os.environ["XDG_RUNTIME_DIR"])
    assert "XDG_RUNTIME_DIR" not in os.environ


@linux
@pytest.mark.slow
def test_memory_is_flat():
    growth = run("""
        def growth(action, count):
            for _ in range(count // 10):
                action()
            before = megabytes()
            for _ in range(count):
                action()
            print(megabytes() - before)

        def open_and_close():
            with Runner(program) as runner:
                use(runner)

        def use(runner):
            runner.run(wide), runner.run(wide), runner.submit(wide), runner.submit(wide)

        like_a_gpu()
        program, wide = chain(16_384, 2), np.zeros((16_384, 4), "float32")
        runner, threaded = Runner(chain(count=2)), Runner(chain())
        growth(lambda: runner.run(x), 10_000)
        growth(lambda: threaded.run(x), 1000)
        growth(lambda: runner.submit(x), 3000)
        growth(open_and_close, 200)
        growth(lambda: use(Runner(program)), 100)
    """)
    assert max(map(float, growth.split())) < 5, growth


@linux
def test_no_adapter_gives_the_command_that_installs_one():
    message = run("print(refused(lambda: Runner(chain())))", VK_DRIVER_FILES="/nonexistent.json")
    assert "apt-get install --no-install-recommends mesa-vulkan-drivers" in message


def test_a_software_adapter_is_announced_once(device):
    output = run("""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            Runner(chain()), Runner(chain())
        print(*(warning.message for warning in caught))
    """)
    assert output.count("is a software adapter") == device.software


@pytest.mark.filterwarnings("error")
def test_no_test_is_warned_for_being_the_first_to_open_a_device(device):
    from wgtorch.runtime.gpu.device import _open

    assert _open.__wrapped__(device.gpu.adapter, True, frozenset()).name == device.name


def test_a_destroyed_device():
    run("""
        import logging
        logging.getLogger("wgpu").disabled = True
        gpu = open_device(backend="wgpu").gpu.adapter.request_device_sync()
        open_device(gpu).software = False
        runner, abandoned = Runner(chain(), gpu), Runner(chain(), gpu)
        for _ in range(9):
            runner.run(x), abandoned.run(x)
            (result,) = runner.submit(x)
        own = runner.inputs
        del abandoned
        gpu.destroy()
        for action in (result.numpy, lambda: runner.run(x), lambda: runner.submit(*own)):
            refused(action)
        assert "lost" in refused(runner.wait)
        refused(lambda: Runner(chain(), gpu))
        runner.close()
        assert (Runner(chain()).run(x)[0] == x).all()
    """)


def test_closing_just_before_another_thread_submits_its_copy():
    run("""
        submit, other = native.submit, Runner(chain(count=1))
        def close_first(*arguments):
            native.submit = submit
            closing = threading.Thread(target=runner.close)
            closing.start(), closing.join()
            submit(*arguments)

        def about_to_close():
            global runner
            runner = Runner(chain(count=1))
            (result,), own = runner.submit(x), runner.inputs
            native.submit = close_first
            return result, own

        assert "closed" in refused(about_to_close()[0].numpy)
        assert (other.submit(about_to_close()[0])[0].numpy() == x).all()
        other.submit(x, out=about_to_close()[1])
        assert (other.run(x)[0] == x).all()
    """)


def test_a_gpu_that_never_answers():
    output = run(
        """
        runner = Runner(chain())
        like_a_gpu()
        [runner.run(x) for _ in range(4)]
        native.SECONDS_FOR_EACH_SUBMIT = 0
        runner.device.backend.poll = lambda *_: False
        native._queue(runner.device.gpu).timeout = 0.1
        for action in (lambda: runner.run(x), lambda: runner.submit(x), runner.wait):
            print(refused(action))
        runner.close()
        del runner.device.backend.poll
        assert (Runner(chain()).run(x)[0] == x).all()
    """
    )
    assert output.count("gave no answer") == 3


def test_a_timeout_that_is_not_a_number():
    message = run("print(refused(lambda: Runner(chain())))", WGTORCH_TIMEOUT="soon")
    assert "WGTORCH_TIMEOUT must be a positive number of seconds, not 'soon'" in message
