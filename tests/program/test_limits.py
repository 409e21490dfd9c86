"""Past a limit, a refusal in little memory. Below the limits, work in proportion to size."""

import cProfile
import json
import os
import pstats
import subprocess
import sys

import pytest

import wgtorch
from tests.marks import sweep
from tests.program.samples import deep, random
from wgtorch.program import limits
from wgtorch.program.inference import _solve
from wgtorch.runtime.compiler.compilation import compile_program

CAPPED_LOAD = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from wgtorch.cli import main
sys.exit(main(["run", sys.argv[1]]))
"""


def tensor(*shape, dtype="float32", **keys):
    return {"type": "tensor", "shape": shape, "dtype": dtype, **keys}


def program(values, chain=(), **keys):
    interface = {"inputIds": [0], "outputIds": [0]}
    return json.dumps({"version": "1", "chain": chain, "values": values, **interface, **keys})


def nested(depth):
    return "[" * depth + "]" * depth


RELU = {"name": "aten.relu.default", "args": [0, 1]}
GIGABYTE = tensor(2**28, weightsOffset=0, weightsLength=2**30)
EXCESSES = {
    "file size": (lambda: " " * (limits.JSON_BYTES + 1), "byte size is 67,108,865, over the limit"),
    "containers": (lambda: "[" + "[]," * 2**24 + "0]", "JSON lists and objects is 16,777,217"),
    "deep nesting": (lambda: nested(10**6), "nesting is deeper than the limit of 64"),
    "nesting": (lambda: f'{{"a": {nested(64)}}}', "nesting is deeper than the limit of 64"),
    "digits": (lambda: '{"version": ' + "9" * 10**6 + "}", "not valid JSON"),
    "calls": (lambda: program([tensor(1)] * 2, [RELU] * 100_001), "calls is 100,001, over"),
    "values": (lambda: program([0] * 1_000_001), "values is 1,000,001, over"),
    "list": (
        lambda: program([tensor(1), {"type": "list", "items": [1] * 65_537}]),
        "values[1]: the length of 'items' is 65,537",
    ),
    "a shared list": (
        lambda: program([tensor(1), {"type": "tensorlist", "items": [0] * 65_536}], [RELU] * 9999),
        "over all calls is 655,314,462",
    ),
    "rank": (lambda: program([tensor(*[1] * 9)]), "values[0]: the rank is 9, over the limit of 8"),
    "elements": (lambda: program([tensor(2**16, 2**15, dtype="bool")]), "values[0]: the element"),
    "empty but vast": (lambda: program([tensor(0, 10**400)]), "values[0]: the element count"),
    "tensor bytes": (lambda: program([tensor(2**30 + 1)]), "values[0]: the byte size of float32"),
    "total bytes": (lambda: program([tensor(2**30)] * 9), "(the largest is values[0]) is 38,6"),
    "a pool": (
        lambda: program([tensor(1)], memoryPlan={"pools": [{"id": 7, "size": 2**40}]}),
        "(the largest is pool 7)",
    ),
    "weights that are not there": (lambda: program([tensor(1), *[GIGABYTE] * 9]), "no such file"),
}


def refusal_under_a_memory_cap(folder):
    finished = subprocess.run(
        [sys.executable, "-c", CAPPED_LOAD, str(folder)],
        capture_output=True,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    )
    assert finished.returncode == 2, finished.stderr
    assert len(finished.stderr) < 1000
    return finished.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
class TestUnderTwoGigabytes:
    @pytest.mark.parametrize("name", sweep(EXCESSES, "deep nesting", "elements", "total bytes"))
    def test_an_excess_is_refused(self, tmp_path, name):
        text, message = EXCESSES[name]
        (tmp_path / "program.json").write_text(text())
        assert message in refusal_under_a_memory_cap(tmp_path)
        (tmp_path / "program.json").unlink()

    @pytest.mark.parametrize(
        ("size", "message"), [(2**36, "over the limit of 34,359"), (2**32, "not enough memory")]
    )
    def test_weights_too_large_to_hold(self, tmp_path, size, message):
        weight = tensor(2**30, weightsOffset=0, weightsLength=2**32)
        (tmp_path / "program.json").write_text(program([tensor(1), weight]))
        with (tmp_path / "weights.bin").open("wb") as sparse:
            sparse.truncate(size)
        assert message in refusal_under_a_memory_cap(tmp_path)
        (tmp_path / "weights.bin").unlink()

    def test_a_tensor_past_the_devices_limit(self, tmp_path):
        builder = wgtorch.Builder()
        row, column = (builder.constant(random(*shape)) for shape in ((1, 2**15), (2**15, 1)))
        builder.build(builder.call("aten.mm.default", column, row)).save(tmp_path)
        refusal = refusal_under_a_memory_cap(tmp_path)
        assert "[32768, 32768]" in refusal
        assert "4,294,967,296 bytes, and this device binds at most" in refusal


def wide(count):
    """Every product is live until the last has been made."""
    builder = wgtorch.Builder()
    made = [builder.input("x", (4, 4))]
    weight = builder.constant(random(4, 4))
    for _ in range(count):
        made.append(builder.call("aten.mm.default", made[-1], weight))
    total = made.pop()
    for each in reversed(made):
        total = builder.call("aten.mm.default", total, each)
    return builder.build(total)


@pytest.mark.parametrize(("shape", "count"), [(deep, 80), (wide, 100)])
def test_loading_and_compiling_take_linear_work(tmp_path, shape, count):
    """Function calls are counted, since a clock would make this test flaky."""

    def work(calls):
        path = shape(calls).save(tmp_path)
        _solve.cache_clear()
        with cProfile.Profile() as loading:
            loaded = wgtorch.load(path)
        with cProfile.Profile() as compiling:
            compile_program(loaded)
        return [pstats.Stats(profile).total_calls for profile in (loading, compiling)]

    work(8)  # Templates are read once.
    for small, large in zip(work(count), work(10 * count), strict=True):
        assert large < {deep: 11, wide: 14}[shape] * small
