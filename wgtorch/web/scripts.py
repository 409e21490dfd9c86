"""The browser's code, as a bundle has it: the npm package's own files, with no build step."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from wgtorch import runtime
from wgtorch.web import vendor
from wgtorch.web.store import Json

PACKAGE = Path(runtime.__file__).with_name("js")
DEMO = Path(__file__).with_name("demo")
_SOURCES = "player"
"""The package's `src` in a bundle, whose folder may be a site that has a `src` of its own."""
_STATIC_IMPORT = re.compile(r'^(?:import|export) [^;()]*?"(\.[^"]+)";', re.MULTILINE)
VERSION: str = json.loads((PACKAGE / "package.json").read_bytes())["version"]


def script_files(*, demo: bool, generates: bool, tokenises: bool, webnn: bool) -> dict[str, bytes]:
    """By their paths in a bundle. None depends on the model, so any manifest goes with them."""
    entries = [path.name for path in PACKAGE.glob("*.js") if path.stem != "index"]
    entries = [name for name in entries if generates or name != "generate.js"]
    texts = {
        f"{_SOURCES}/{path.relative_to(PACKAGE / 'src').as_posix()}": path.read_text("utf-8")
        for path in (PACKAGE / "src").rglob("*.js")
        if webnn or path.parent.name != "webnn"
    }
    texts = {name: _with_vendored(name, text) for name, text in texts.items()}
    for name in entries:
        texts[name] = (PACKAGE / name).read_text("utf-8").replace('"./src/', f'"./{_SOURCES}/')
    if demo:
        texts |= {f"demo/{path.name}": path.read_text("utf-8") for path in DEMO.glob("*.*")}
        links = (f'<link rel="modulepreload" href="{n}" />' for n in _needs("demo/main.js", texts))
        texts["index.html"] = texts.pop("demo/index.html").replace("<!-- modules -->", _list(links))
    # A browser then asks for all of an entry's modules at once, and not level by level.
    texts |= {n: texts[n] + _list(f'import "./{m}";' for m in _needs(n, texts)) for n in entries}
    types = [path for path in PACKAGE.glob("*.d.ts") if path.name != "index.d.ts"]
    files = {path.name: path.read_bytes() for path in types}
    files |= {name: text.encode() for name, text in texts.items()}
    return dict(sorted((files | (vendor.vendored_files() if tokenises else {})).items()))


def stubs(*, tokenises: bool, webnn: bool) -> dict[str, bytes]:
    """For the modules that a bundle lacks. A bundler follows every import, even one never run."""
    needs = {} if webnn else {f"{_SOURCES}/webnn/backend.js": "WebNN"}
    needs |= {f"vendor/{package.name}.js": "text" for package in vendor.PACKAGES if not tokenises}
    return {
        name: f'throw new Error("use the scripts of a bundle that has {what}.");\n'.encode()
        for name, what in needs.items()
    }


def script_bytes(scripts: Mapping[str, bytes], manifest: Json) -> int:
    """Of those that the demo page fetches for this model, or that another page would."""
    task, page, generator = (manifest.get(key) or {} for key in ("task", "demo", "generation"))
    tokenizer = generator.get("tokenizer") or {}
    reader = {"image": "images"}.get(task.get("reads", ""), task.get("reads"))
    uses = {
        "wgtorch.js": True,
        "pipeline.js": task,
        f"{_SOURCES}/tasks/{task.get('answer')}.js": task,
        f"{_SOURCES}/tasks/inputs/{reader}.js": task,
        "generate.js": generator,
        "vendor/tokenizers.js": tokenizer or task.get("tokenizer"),
        "vendor/jinja.js": tokenizer.get("chatTemplate"),
        f"demo/{page.get('module')}.js": page,
    } | dict.fromkeys(("index.html", "demo/style.css", "demo/main.js"), page)
    texts = {name: content.decode() for name, content in scripts.items()}
    first = [name for name, used in uses.items() if used and name in scripts]
    fetched = {each for name in first for each in (name, *_needs(name, texts))}
    return sum(len(scripts[name]) for name in fetched)


def _with_vendored(name: str, text: str) -> str:
    folder = "../" * name.count("/") + "vendor"
    return re.sub(rf'import\("{vendor.SCOPE}/(\w+)"\)', rf'import("{folder}/\1.js")', text)


def _needs(name: str, texts: Mapping[str, str]) -> list[str]:
    """The modules that must arrive before this one can run."""
    found = [name]
    for importer in found:
        for path in _STATIC_IMPORT.findall(texts[importer]):
            needed = posixpath.normpath(posixpath.join(posixpath.dirname(importer), path))
            if needed not in found:
                found.append(needed)
    return found[1:]


def _list(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
