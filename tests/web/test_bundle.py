"""Writing bundles, with no browser."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.operators import variable
from tests.tasks.programs import reciter
from tests.web import programs
from wgtorch import Builder, WgtorchError
from wgtorch.cli import main
from wgtorch.web import store
from wgtorch.web.bundle import bundle
from wgtorch.web.folder import write_folder
from wgtorch.web.scripts import stubs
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
    assert (image["mean"], image["crop"]) == ([0.5] * 3, 0.9)


def test_the_command_says_when_a_tensor_is_past_the_default_limits(tmp_path, capsys):
    for most, past in ((2**25, False), (2**25 + 4, True)):
        b = Builder()
        squares = b.input("x", (variable.size("squares", 1, most, 6),))
        b.build([b.call("aten.neg.default", squares)]).save(source := tmp_path / str(most))
        assert main(["bundle", str(source), "--no-demo", "-o", str(tmp_path / "site")]) == 0
        said = capsys.readouterr().out
        assert ("a tensor of 129 MiB" in said) == ("--max-pixels" in said) == past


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


class Killed(BaseException):
    pass


@pytest.mark.parametrize("when", [1, 3, -2, -1])
def test_a_killed_run_leaves_one_whole_model_and_can_be_repeated(tmp_path, monkeypatch, when):
    """The earlier model reads text and the later does not, and each has another release's page."""
    site, fresh = tmp_path / "site", tmp_path / "fresh"
    earlier = {"index.html": b"1", "data/a": b"a", "vendor/library.js": b"code"}
    write_folder(site, {"name": "earlier"}, earlier)
    later = {"data/b": b"b", "index.html": b"2", "player/new.js": b"2"}
    order = [".bundling.json", *later, "bundle.json", "vendor/library.js"]
    replace = Path.replace

    def killed_at(draft, target):
        if target == site / order[when]:
            monkeypatch.setattr("shutil.rmtree", lambda *given, **options: None)
            raise Killed
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", killed_at)
    with pytest.raises(Killed):
        write_folder(site, {"name": "later"}, later, {"vendor/library.js": b"left out"})
    monkeypatch.undo()
    needed = later if manifest(site)["name"] == "later" else earlier
    assert all(contents(site)[name] == needed[name] for name in needed.keys() - {"index.html"})
    for folder in (site, fresh):
        write_folder(folder, {}, {"index.html": b"3"})
    assert contents(site) == contents(fresh)


def test_the_page_and_its_scripts_are_the_same_for_every_model(tmp_path):
    """So bundling again changes the model in the one rename of the manifest."""
    for name, program in (("chat", reciter()), ("picture", programs.classifier())):
        bundle(program, tmp_path / name)
    chat, picture = contents(tmp_path / "chat"), contents(tmp_path / "picture")
    differing = {name for name in chat.keys() & picture.keys() if chat[name] != picture[name]}
    assert differing == {"bundle.json", *stubs(tokenises=False, webnn=True)}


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
