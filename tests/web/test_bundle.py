"""Writing bundles, with no browser."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.web import programs
from wgtorch import Builder, WgtorchError
from wgtorch.cli import main
from wgtorch.web import store
from wgtorch.web.bundle import bundle
from wgtorch.web.variants import for_browser


def manifest(path):
    return json.loads((path / "bundle.json").read_text())


def contents(path):
    files = (file for file in path.rglob("*") if file.is_file())
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}


def test_needs_neither_torch_nor_a_gpu(tmp_path):
    from wgtorch.verification.recorded import record_references

    program = programs.affine()
    program.save(tmp_path / "model")
    record_references(program, [np.ones(6, np.float32)]).save(tmp_path / "r.safetensors")
    code = (
        "import sys; sys.modules.update(torch=None, wgpu=None); from wgtorch.cli import main;"
        "sys.exit(main('bundle model -o site --references r.safetensors'.split()))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert manifest(tmp_path / "site")["editions"][0]["variants"][0]["checks"]


def test_the_command_takes_a_folder_of_two_precisions(tmp_path, capsys):
    source, output, labels = tmp_path / "colours", tmp_path / "site", tmp_path / "labels.txt"
    programs.classifier("f2").save(source / "program-fp16.json")
    programs.classifier().save(source / "program.json")
    labels.write_bytes("\ufeffrot\r\ngrün\r\nblau\r\n\r\n \n".encode())
    options = ["-o", output, "--labels", labels, "--mean", "0.5", "--crop", "0.9", "--verify"]
    assert main(["bundle", str(source), *map(str, options)]) == 0
    assert "labels view" in capsys.readouterr().out
    written = manifest(output)
    assert (written["name"], written["labels"]) == ("colours", ["rot", "grün", "blau"])
    assert [edition["precision"] for edition in written["editions"]] == ["fp32", "fp16"]
    image = written["task"]["image"]
    assert (image["mean"], image["fit"], image["crop"]) == ([0.5] * 3, "crop", 0.9)


def test_every_device_has_a_variant_and_half_activations_need_the_feature(tmp_path):
    bundle(programs.classifier("f2"), tmp_path)
    variants = manifest(tmp_path)["editions"][0]["variants"]
    narrow = [variant for variant in variants if not variant["limits"]]
    assert variants[: len(narrow)] == narrow
    assert [(v["software"], v["features"]) for v in narrow[-2:]] == [(False, []), (True, [])]
    for variant in variants:
        shaders = "".join(json.loads((tmp_path / variant["plan"]["path"]).read_text())["shaders"])
        assert ("enable f16" in shaders) == ("shader-f16" in variant["features"])
        assert ("enable subgroups" in shaders) == ("subgroups" in variant["features"])


def test_only_shaders_that_use_subgroups_enable_them():
    assert for_browser("subgroupAdd(x)").startswith("enable subgroups;")
    assert for_browser("@builtin(subgroup_size)").startswith("enable subgroups;")
    assert for_browser("// unlike subgroupAdd\nx") == "// unlike subgroupAdd\nx"


def test_the_store_keeps_each_array_once_and_gives_readers_only_their_own(monkeypatch):
    monkeypatch.setattr(store, "FILE_BYTES", 64)
    common, first, second = np.arange(50, dtype="f4"), np.ones(3, "f2"), np.ones(9, "i4")
    shelf = store.Store()
    for reader, own in enumerate([first, second]):
        shelf.add_array(reader, common, 0)
        shelf.add_array(reader, own, 0, 200)
    shelf.pack()
    assert sum(map(len, shelf.files.values())) == 200 + 8 + 36
    assert max(map(len, shelf.files.values())) == 64
    for reader, tail in enumerate([first.tobytes() + b"\0\0", second.tobytes()]):
        transfers, buffer = shelf.transfers(reader), bytearray(200 + len(tail))
        assert sum(transfer["file"]["size"] for transfer in transfers) == len(buffer)
        for transfer in transfers:
            content = shelf.files[transfer["file"]["path"]]
            for start, _, offset, size in transfer["copies"]:
                buffer[offset : offset + size] = content[start : start + size]
        assert buffer == common.tobytes() + tail


def test_bundling_again_removes_its_old_files_and_no_others(tmp_path):
    bundle(programs.affine(2), tmp_path / "site")
    (tmp_path / "site/data/mine.bin").write_bytes(b"mine")
    for path in ("site", "fresh"):
        bundle(programs.affine(3), tmp_path / path, demo=False)
    assert contents(tmp_path / "site") == contents(tmp_path / "fresh") | {"data/mine.bin": b"mine"}


@pytest.mark.parametrize("name", ["index.html", "bundle.json", "demo/style.css"])
def test_never_replaces_what_the_user_wrote(tmp_path, name):
    bundle(programs.affine(2), tmp_path)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(WgtorchError, match=f"{name} is not"):
        bundle(programs.affine(3), tmp_path)
    assert contents(tmp_path) == before


def test_a_manifest_cannot_have_files_outside_the_folder_removed(tmp_path):
    bundle(programs.affine(), site := tmp_path / "site")
    (tmp_path / "outside.js").write_bytes((site / "verify.js").read_bytes())
    forged = manifest(site)
    forged["files"]["../outside.js"] = forged["files"]["verify.js"]
    (site / "bundle.json").write_text(json.dumps(forged))
    bundle(programs.affine(), site)
    assert (tmp_path / "outside.js").exists()


def test_a_full_disk_leaves_the_earlier_bundle_whole(tmp_path, monkeypatch):
    bundle(programs.affine(2), tmp_path)
    before, room = contents(tmp_path), iter([None])

    def fsync(descriptor):
        if next(room, "full"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(WgtorchError, match="No space left"):
        bundle(programs.affine(3), tmp_path)
    assert contents(tmp_path).items() >= before.items()
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: "out", {}, "takes a Program"),
        (lambda: [programs.affine()] * 2, {}, "one program of each precision"),
        (lambda: [programs.affine(), programs.affine(2, "f2", 5)], {}, "not the same model"),
        (lambda: [programs.rows(), programs.rows("f2", 9)], {}, r"1\.\.40.* against .*1\.\.9"),
        (programs.affine, {"view": "mask"}, "needs one image input"),
        (programs.classifier, {"view": "boxes"}, "boxes view needs a first output"),
        (programs.classifier, {"view": "poses"}, "view must be one of"),
        (programs.classifier, {"sample": __file__}, "cannot read it as an image"),
        (lambda: programs.classifier(image={"mean": [0, 1]}), {}, "2 numbers, for 3 channels"),
    ],
)
def test_refusals_write_nothing(tmp_path, make, options, message):
    with pytest.raises(WgtorchError, match=message):
        bundle(make(), tmp_path / "site", **options)
    assert not (tmp_path / "site").exists()


def test_labels_must_be_as_many_as_the_classes(tmp_path):
    builder = Builder()
    scores = builder.call("aten.mean.dim", builder.input("x", (1, 3, 4, 4)), [2, 3])
    program = builder.build([scores], metadata={"labels": ["background", "r", "g", "b"]})
    with pytest.raises(WgtorchError, match="4 labels for 3 classes"):
        bundle(program, tmp_path)
