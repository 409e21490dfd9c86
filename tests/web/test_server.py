import http.client
import re
import signal
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from wgtorch import WgtorchError
from wgtorch.cli import main
from wgtorch.web.folder import write_folder
from wgtorch.web.server import Server


def get(url, path, **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.headers["Content-Type"], response.read()


@pytest.fixture(scope="module")
def outside(site, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "index.html").write_text("private")
    folder = site.root / "served"
    (folder / "linked").mkdir(parents=True)
    (folder / "a.js").write_text("public")
    (folder / ".env").write_text("private")
    (folder / "folder").symlink_to(outside)
    (folder / "linked/index.html").symlink_to(outside / "index.html")
    return outside.name


@pytest.mark.parametrize(
    "path",
    [
        "/../{}/index.html",
        "/served/%2e%2e/%2e%2e/{}/index.html",
        "/served/folder/index.html",
        "/served/linked/",
        "/served/.env",
        "/served/",
        "/served/a.js%00",
    ],
)
def test_serves_only_the_folders_own_files(site, outside, path):
    assert get(site.url, "/served/a.js") == (200, "text/javascript", b"public")
    assert get(site.url, path.format(outside))[0] == 404


def test_answers_only_to_local_names(site):
    assert get(site.url, "/", Host="localhost:8000")[0] == 200
    assert get(site.url, "/", Host="elsewhere.example")[0] == 403


def test_refusals(site, tmp_path):
    with pytest.raises(WgtorchError, match="no such folder"):
        Server(tmp_path / "missing")
    for port in (urlsplit(site.url).port, 70_000):
        with pytest.raises(WgtorchError, match=f"port {port}"):
            Server(tmp_path, port=port)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("program.json", "is a program, not a bundle. Run `wgtorch bundle . -o site`"),
        ("index.html", "holds no bundle"),
        ("bundle.json", "holds no bundle"),
    ],
)
def test_the_command_refuses_a_folder_with_no_bundle(tmp_path, monkeypatch, capsys, name, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Server, "serve_forever", lambda server: pytest.fail("it served"))
    (tmp_path / name).write_text("{}")
    assert main(["serve", ".", "--port", "0"]) == 2
    assert message in capsys.readouterr().err


def test_the_command_listens_on_loopback_until_interrupted(tmp_path):
    (tmp_path / "index.html").write_text("hello")
    write_folder(tmp_path / "models/my net", {}, {"index.html": b"demo"})
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from wgtorch.cli import main; sys.exit(main('serve . --port 0'.split()))"
    )
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
            assert get(url, "/")[2] == b"hello"
            assert process.stdout.readline() == f"A bundle is at {url}models/my%20net/\n"
            assert get(url, "/models/my%20net/")[2] == b"demo"
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
