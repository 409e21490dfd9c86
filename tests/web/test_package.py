"""The npm package, as a bundler and a server see it."""

import gzip
import json
import re
import subprocess
import tomllib
from pathlib import Path

from tests.web.tools import node_tool, tool
from wgtorch.tasks.task import kinds
from wgtorch.web import vendor
from wgtorch.web.scripts import DEMO, PACKAGE, script_files

ROOT = Path(__file__).parents[2]


def test_what_a_bundler_leaves_of_load_and_run_is_small():
    page = 'import { load } from "./index.js"; (await load("/model/")).run([]);'
    command = [node_tool("esbuild"), "--bundle", "--minify", "--format=esm"]
    made = subprocess.run(command, input=page.encode(), cwd=PACKAGE, capture_output=True)
    assert b"createBindGroup" in made.stdout, made.stderr
    assert len(gzip.compress(made.stdout)) <= 12_000


def test_a_server_can_import_it_and_finds_the_declared_names():
    code = """
        const before = Reflect.ownKeys(globalThis).length, all = await import("./index.js");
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


def test_the_page_imports_only_public_names_and_all_at_once():
    for path in DEMO.glob("*.js"):
        outside = re.findall(r'"\.\./([^"]+)"', path.read_text("utf-8"))
        assert all((PACKAGE / name).is_file() and "/" not in name for name in outside), path
    files = script_files(demo=True, generates=False, tokenises=False)
    assert b'<link rel="modulepreload" href="player/shapes.js" />' in files["index.html"]
    assert b'import "./player/shapes.js";' in files["wgtorch.js"]
