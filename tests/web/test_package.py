"""The npm package, as a bundler and a server see it."""

import gzip
import json
import re
import shutil
import subprocess
import tarfile
import tomllib
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.tasks.programs import sentiment
from tests.web.tools import node_tool, tool
from wgtorch import bundle
from wgtorch.tasks.task import kinds
from wgtorch.web import vendor
from wgtorch.web.scripts import DEMO, PACKAGE, script_files

ROOT = Path(__file__).parents[2]


def test_what_a_bundler_leaves_of_load_and_run_is_small():
    page = 'import { load } from "./index.js"; (await load("/model/")).run([]);'
    command = [node_tool("esbuild"), "--bundle", "--minify", "--format=esm"]
    command.append("--external:./webnn/backend.js")  # A page fetches it only to use WebNN.
    made = subprocess.run(command, input=page.encode(), cwd=PACKAGE, capture_output=True)
    assert b"createBindGroup" in made.stdout, made.stderr
    assert len(gzip.compress(made.stdout)) <= 12_000


def test_a_server_can_import_it_and_finds_the_declared_names():
    code = """
        const before = Reflect.ownKeys(globalThis).length, all = await import("./index.js");
        await import("./worker.js");
        const refusal = await all.pipeline("/model/").catch((error) => error.code);
        const leaked = Reflect.ownKeys(globalThis).length - before;
        console.log(JSON.stringify([Object.keys(all), refusal, leaked]));
    """
    command = [tool("node"), "--input-type=module", "--eval", code]
    names, refusal, leaked = json.loads(subprocess.check_output(command, cwd=PACKAGE))
    types = "".join(path.read_text("utf-8") for path in PACKAGE.glob("*.d.ts"))
    assert set(names) == set(re.findall(r"^export (?:function|class) (\w+)", types, re.MULTILINE))
    assert (refusal, leaked) == ("unsupported", 0)


def test_it_has_pythons_version_and_the_libraries_that_bundles_have():
    package = json.loads((PACKAGE / "package.json").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert package["version"] == project["version"]
    vendored = {f"{vendor.SCOPE}/{each.name}": each.version for each in vendor.PACKAGES}
    assert package["dependencies"] == vendored
    checked = json.loads((ROOT / "package.json").read_text())["devDependencies"]
    assert checked.items() >= vendored.items()


def test_every_task_has_its_twin():
    table = (PACKAGE / "src/tasks/pipeline.js").read_text("utf-8")
    assert set(re.findall(r'(\w+): \(\) => import\("\./\w+\.js"\)', table)) >= set(kinds())
    answers = (PACKAGE / "pipeline.d.ts").read_text("utf-8").partition("interface Answers {")[2]
    assert set(re.findall(r"^  (\w+):", answers.partition("\n}")[0], re.MULTILINE)) == set(kinds())


def test_the_page_imports_only_public_names_and_all_at_once():
    for path in DEMO.glob("*.js"):
        outside = re.findall(r'"\.\./([^"]+)"', path.read_text("utf-8"))
        assert all((PACKAGE / name).is_file() and "/" not in name for name in outside), path
    files = script_files(demo=True, generates=False, tokenises=False, webnn=False)
    assert b'<link rel="modulepreload" href="player/shapes.js" />' in files["index.html"]
    assert b'import "./player/shapes.js";' in files["wgtorch.js"]


@pytest.fixture(scope="module")
def application(tmp_path_factory):
    """The example, with the packed file in place and the checkout's other packages round it."""
    root = tmp_path_factory.mktemp("application")
    (root / "node_modules").symlink_to(Path(node_tool("vite")).parents[1], target_is_directory=True)
    local = shutil.ignore_patterns("node_modules", "dist", "public")
    folder = shutil.copytree(ROOT / "examples/vite", root / "example", ignore=local)
    subprocess.run([tool("npm"), "pack", "--silent", PACKAGE], cwd=root, check=True)
    with tarfile.open(*root.glob("*.tgz")) as archive:
        archive.extractall(folder / "node_modules", filter="data")
    (folder / "node_modules/package").rename(folder / "node_modules/wgtorch")
    bundle(sentiment(), folder / "public/model", demo=False)
    return folder


@pytest.mark.parametrize(
    "module",
    [
        "wgtorch/worker",
        "wgtorch",
        pytest.param("../public/model/pipeline.js", marks=pytest.mark.slow),
    ],
)
def test_vite_builds_the_example_from_the_packed_file(page, site, application, tmp_path, module):
    source = (ROOT / "examples/vite/src/main.ts").read_text("utf-8")
    (application / "src/main.ts").write_text(source.replace("wgtorch/worker", module), "utf-8")
    subprocess.run([node_tool("tsc")], cwd=application, check=True)
    command = [node_tool("vite"), "build", "--outDir", site.root / tmp_path.name]
    subprocess.run(command, cwd=application, check=True)
    page.goto(f"{site.url}{tmp_path.name}/")
    page.fill("input", "good, good")
    page.click("button")
    expect(page.get_by_role("status")).to_have_text("glad: 88.1%", timeout=60_000)
    fetched = " ".join(page.evaluate("performance.getEntries().map(({ name }) => name)"))
    assert not re.search(r"/(boxes|images|audio|generator|verify|backend|dist)-", fetched)
