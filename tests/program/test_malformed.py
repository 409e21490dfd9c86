"""Each fault in a program file is refused with the file's name and the place."""

import hashlib
import re

import numpy as np
import pytest

import wgtorch
from tests.program.samples import edit, network
from wgtorch import Builder, WgtorchError
from wgtorch.program import digests, loading

# The calls of `network`.
CONVOLUTION, CLAMP, SPLIT, CAT, MEAN, MM = range(6)


def argument(document, call, position):
    return document["values"][document["chain"][call]["args"][position]]


def point(document, call, position, index):
    document["chain"][call]["args"][position] = index


def result_of(document, call):
    return document["chain"][call]["args"][-1]


def share_pool(document, first, second):
    second["memObjId"] = first["memObjId"]
    for pool in document["memoryPlan"]["pools"]:
        pool["size"] = 4096


FAULTS = [
    (lambda d: d.pop("version"), "no 'version'"),
    (lambda d: d.update(version="4"), "version '4' is unknown"),
    (lambda d: d.update(version=1), "version 1 is unknown"),
    (lambda d: d.pop("chain"), "'chain' is missing"),
    (lambda d: d.update(values={}), "'values' must be a list"),
    (lambda d: d["chain"][CAT].update(name="aten.dog.default"), "unknown operator at call 3"),
    (lambda d: d["chain"][CAT].update(args=[]), "call 3 (aten.cat.default): there are no arg"),
    (lambda d: d["chain"][CAT].update(source=[]), "chain[3]: 'source' must be an object"),
    (lambda d: point(d, MM, 0, 999), "call 5 (aten.mm.default): index 999 is outside"),
    (lambda d: point(d, MM, 0, -1), "index -1 is outside"),
    (lambda d: point(d, MM, 0, True), "chain[5]: each item of 'args' must be a whole number"),
    (lambda d: point(d, CLAMP, 0, result_of(d, MM)), "is read before anything defines it"),
    (lambda d: point(d, CLAMP, 0, result_of(d, CLAMP)), "is read before anything defines it"),
    (lambda d: point(d, CLAMP, -1, result_of(d, CONVOLUTION)), "is already defined"),
    (lambda d: point(d, CLAMP, -1, d["inputIds"][0]), "is already defined"),
    (lambda d: point(d, MEAN, 1, d["inputIds"][0]), "call 4 (aten.mean.dim): argument 'dim'"),
    (lambda d: d["chain"][MM]["args"].insert(0, 0), "expected 2 arguments, got 3"),
    (lambda d: d["chain"].pop(), "outputIds: nothing defines"),
    (lambda d: argument(d, MM, -1).update(shape=[3, 1]), "declared float32 [3, 1], but these"),
    (lambda d: argument(d, MM, -1).update(dtype="int32"), "declared int32 [1, 3], but these"),
    (lambda d: argument(d, MM, -1).update(dtype="complex64"), "dtype 'complex64' is not one of"),
    (lambda d: argument(d, MM, -1).update(shape=[-1, -3]), "whole numbers from 0 up"),
    (lambda d: argument(d, MM, -1).update(type="matrix"), "'type' must be tensor"),
    (lambda d: argument(d, CONVOLUTION, 3).update(items=[0, 0]), "default in stem): "),
    (lambda d: argument(d, CONVOLUTION, 3).update(items=["1"]), "expected a number"),
    (lambda d: argument(d, CLAMP, 1).update(value="0; } fn f() {"), "argument 'min' must be"),
    (lambda d: argument(d, CLAMP, 1).update(value=float("nan")), "NaN is not strict JSON"),
    (lambda d: argument(d, SPLIT, 1).update(items=[1, 2, 1]), "must be a tensorlist of 3"),
    (lambda d: argument(d, CAT, 0).update(items=[result_of(d, SPLIT)]), "is not a tensor"),
    (lambda d: argument(d, MM, 1).update(weightsLength=44), "[4, 3] takes 48 bytes"),
    (lambda d: argument(d, MM, 1).update(weightsOffset=-4), "'weightsOffset' is negative"),
    (lambda d: argument(d, MM, 1).pop("weightsOffset"), "'weightsOffset' is missing"),
    (lambda d: argument(d, MM, 1).update(memObjId=0), "a constant cannot be in a pool"),
    (lambda d: argument(d, MM, -1).update(memObjId=99), "memoryPlan has no pool 99"),
    (lambda d: d["memoryPlan"]["pools"][0].update(size=4), "but pool 0 has 4"),
    (lambda d: d["memoryPlan"]["pools"][1].update(id=0), "pools[1]: its id is taken"),
    (lambda d: share_pool(d, argument(d, MM, 0), argument(d, MM, -1)), "both live in pool"),
    (
        lambda d: share_pool(d, *(d["values"][i] for i in argument(d, SPLIT, -1)["items"])),
        "both live in pool",
    ),
    (lambda d: d.update(inputIds=[0, 0], inputNames=None), "inputIds: a value is listed twice"),
    (lambda d: d.update(inputIds=[d["chain"][MM]["args"][1]]), "not a constant"),
    (lambda d: d.update(inputNames=["a", "b"]), "inputNames: expected 1 distinct names"),
    (lambda d: d.update(outputNames=["a\0"]), "must be text with no control characters"),
    (lambda d: d.update(outputIds=[result_of(d, SPLIT)]), "outputIds: values["),
    (lambda d: d.update(structure={"kind": "tuple", "items": [1]}), "structure: 1 is neither"),
    (lambda d: d.update(metadata={"labels": [1]}), "metadata.labels"),
    (lambda d: d.update(metadata={"image": {"std": [0]}}), "metadata.image: std cannot be 0"),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named(tmp_path, fault, message):
    path = edit(network().save(tmp_path), fault)
    with pytest.raises(WgtorchError, match=f"^{re.escape(str(path))}: .*{re.escape(message)}"):
        wgtorch.load(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"version": "1",\n "chain": [', "line 2 column 12"),
        (b"\x80\x02\xff", "not valid JSON"),
        (b"[]", "a program is a JSON object"),
        (b'{"version": "1", "version": "2"}', "two different values for the key 'version'"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_file_that_is_no_program(tmp_path, text, message):
    (tmp_path / "program.json").write_bytes(text)
    with pytest.raises(WgtorchError, match=f"program.json: .*{message}"):
        wgtorch.load(tmp_path)


def test_all_unknown_operators_are_listed_at_once(tmp_path):
    def rename(document):
        document["chain"][1]["name"], document["chain"][4]["name"] = "my.first", "my.second"

    with pytest.raises(WgtorchError, match=r"call 1 \(my.first\), call 4 \(my.second\)"):
        wgtorch.load(edit(network().save(tmp_path), rename))


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 480\n"


@pytest.mark.parametrize(
    ("damage", "has_digest", "message"),
    [
        (lambda data: data[:-1], False, r"479 bytes, but values\[\d+\] .* truncated"),
        (lambda data: b"", True, "truncated"),
        (lambda data: data[::-1], True, "SHA-256"),
        (lambda data: data + data, True, "SHA-256"),
        (lambda data: data + data, False, "960 bytes, but program.json uses 480"),
        (lambda data: LFS_POINTER, False, "git lfs pull"),
        (lambda data: None, True, "no such file, and program.json needs 480 bytes"),
    ],
)
def test_bad_weights(tmp_path, damage, has_digest, message):
    path, weights = network().save(tmp_path), tmp_path / "weights.bin"
    if not has_digest:
        edit(path, lambda document: document.pop("weightsSha256"))
    data = damage(weights.read_bytes())
    weights.unlink()
    if data is not None:
        weights.write_bytes(data)
    with pytest.raises(WgtorchError, match=f"weights.bin: .*{message}"):
        wgtorch.load(path)


def test_a_large_file_is_checked_by_its_pieces_unless_they_differ(tmp_path, monkeypatch):
    for module in (digests, loading):
        monkeypatch.setattr(module, "PIECE_BYTES", 50)
    monkeypatch.setenv("WGTORCH_CACHE_MB", "0")
    path, weights = network().save(tmp_path), tmp_path / "weights.bin"
    data, sha256, hashed = weights.read_bytes(), hashlib.sha256, []
    pieces = b"".join(sha256(data[start:][:50]).digest() for start in range(0, len(data), 50))
    tree = sha256(sha256(data).hexdigest().encode() + pieces).hexdigest()
    assert f'"weightsTreeSha256": "{tree}"' in path.read_text()
    monkeypatch.setattr(hashlib, "sha256", lambda x: hashed.append(bytes(x)) or sha256(x))
    wgtorch.load(path)
    assert data not in hashed

    weights.write_bytes(changed := bytes(4) + data[4:])
    with pytest.raises(WgtorchError, match="SHA-256"):
        wgtorch.load(path)
    edit(path, lambda document: document.update(weightsSha256=sha256(changed).hexdigest()))
    wgtorch.load(path)
    weights.write_bytes(data)
    with pytest.raises(WgtorchError, match="SHA-256"):
        wgtorch.load(path)


@pytest.mark.parametrize(
    ("dtype", "data", "message"),
    [("bool", b"\x02", "0 or 1"), ("int64", (2**40).to_bytes(8, "little"), "held in 32 bits")],
)
def test_a_constant_that_the_kernels_would_misread(tmp_path, dtype, data, message):
    builder = Builder()
    path = builder.build(builder.constant(np.ones(1, dtype))).save(tmp_path)
    (tmp_path / "weights.bin").write_bytes(data)
    with pytest.raises(WgtorchError, match="SHA-256"):
        wgtorch.load(path)
    edit(path, lambda document: document.update(weightsSha256=hashlib.sha256(data).hexdigest()))
    with pytest.raises(WgtorchError, match=rf"values\[0\]: .*{message}"):
        wgtorch.load(path)
