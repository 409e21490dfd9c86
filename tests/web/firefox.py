"""One tab of a stock Firefox, driven by WebDriver BiDi. Playwright needs a build of its own."""

import contextlib
import itertools
import json
import re
import subprocess
import threading

import pytest
from websockets.sync.client import connect

from tests.web.tools import tool

PREFERENCES = {
    "dom.webgpu.enabled": True,
    "gfx.webgpu.ignore-blocklist": True,
    # The tests' server has a numeric address, so Firefox reaches that and nothing else.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
}

in_every_browser = pytest.mark.parametrize(
    "page", ["chromium", pytest.param("firefox", marks=pytest.mark.slow)], indirect=True
)
"""For tests that need no more of a page than `Tab` has."""


class Tab:
    """`goto` and `evaluate`, as Playwright's pages have them. `problems` are uncaught errors."""

    def __init__(self, socket):
        self.problems = []
        self._socket, self._ids = socket, itertools.count()
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, function, argument=None):
        expression = f"({function})({json.dumps(argument)})"
        target = {"context": self._context}
        reply = self._send(
            "script.evaluate", expression=expression, target=target, awaitPromise=True
        )
        assert reply["type"] == "success", reply["exceptionDetails"]["text"]
        return _plain(reply["result"], {})

    def _send(self, method, **parameters):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": parameters}))
        while (message := json.loads(self._socket.recv(timeout=120))).get("id") != number:
            if message.get("params", {}).get("type") == "javascript":
                self.problems.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


def _plain(remote, seen):
    """A value as BiDi sends it, in Python. An object that occurs twice is spelled out once."""
    kind, value = remote["type"], remote.get("value")
    if kind == "number" and isinstance(value, str):
        return float(value)
    if kind not in ("array", "object"):
        return value
    if value is None:
        return seen[remote["internalId"]]
    if kind == "array":
        plain = [_plain(item, seen) for item in value]
    else:
        plain = {key: _plain(item, seen) for key, item in value}
    seen[remote.get("internalId")] = plain
    return plain


@contextlib.contextmanager
def open_tab(profile):
    lines = (f'user_pref("{name}", {json.dumps(value)});' for name, value in PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    command = [tool("firefox-esr"), "--headless", "--profile", profile, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(
                found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line))
            )
            # Firefox would stall on a full pipe.
            threading.Thread(target=process.stderr.read, daemon=True).start()
            with connect(f"{address}/session", max_size=None, proxy=None) as socket:
                yield Tab(socket)
        finally:
            process.terminate()
            process.wait()
