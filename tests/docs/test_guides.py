"""The examples of the README, the tutorial and the guides. CONTRIBUTING.md explains the marks."""

import ast
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer

from wgtorch.cli import main
from wgtorch.cli.application import application
from wgtorch.ops.core.registry import OPERATORS

ROOT = Path(__file__).parents[2]
GUIDES = [ROOT / "docs" / "tutorial.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- (?:file: (?P<file>\S+)|not run: (?P<reason>[^\n]+)) -->\n)?"
    r"```(?P<language>python|sh)\n(?P<code>.*?)^```",
    re.DOTALL | re.MULTILINE,
)


def name(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    return list(BLOCK.finditer(page.read_text("utf-8")))


def commands(script):
    lines = script.replace("\\\n", " ").replace(" && ", "\n").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """What an example imports from this folder or registers is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    operators = set(OPERATORS)
    monkeypatch.delitem(sys.modules, "model", raising=False)
    yield
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)
    for operator in set(OPERATORS) - operators:
        del OPERATORS[operator]


def run(page, examples):
    names = {"__name__": "example"}
    for block in examples:
        if block["file"]:
            Path(block["file"]).write_text(block["code"], "utf-8")
        elif block["language"] == "python":
            # The blank lines make a traceback show the page's own line.
            padding = "\n" * block.string.count("\n", 0, block.start("code"))
            exec(compile(padding + block["code"], page, "exec"), names)
        else:
            for program, *arguments in commands(block["code"]):
                assert program == "wgtorch", f"mark the block that runs {program} as not run"
                assert main(arguments) == 0, shlex.join(arguments)
    for test in [value for key, value in names.items() if key.startswith("test_")]:
        test()


@pytest.mark.usefixtures("empty_folder")
@pytest.mark.parametrize(
    "page", [page for page in GUIDES if not all(b["reason"] for b in blocks(page))], ids=name
)
def test_a_guide_runs(page):
    run(page, [block for block in blocks(page) if not block["reason"]])


@pytest.mark.usefixtures("empty_folder")
def test_the_python_of_the_readme_runs(capsys):
    page = ROOT / "README.md"
    run(page, [b for b in blocks(page) if b["language"] == "python" and not b["reason"]])
    assert capsys.readouterr().out.startswith("OK")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name)
def test_examples_parse_and_use_only_flags_that_exist(page):
    known = typer.main.get_command(application).commands
    for block in blocks(page):
        if block["language"] == "python":
            ast.parse(block["code"])
            continue
        for program, *arguments in commands(block["code"]):
            if program == "wgtorch" and not arguments[0].startswith("-"):
                options = known[arguments[0]].params
                flags = {flag for each in options for flag in (*each.opts, *each.secondary_opts)}
                assert {word for word in arguments if re.match("--?[a-z]", word)} <= flags
