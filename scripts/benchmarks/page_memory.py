"""How much memory Chromium holds outside the GPU while it loads a large model. Linux only.

Usage: python -m scripts.benchmarks.page_memory [MEGABYTES]. It prints the peak growth of each
process's resident memory, on a first visit and on a second. With a software adapter, the GPU
process holds the weights themselves. What it shares with the page is counted once, as the page's.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import numpy as np

import wgtorch
from wgtorch.web.server import Server

FLAGS = ["--headless", "--no-sandbox", "--enable-unsafe-webgpu", "--enable-logging=stderr"]
FLAGS += ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
WIDTH = 2048
PAGE = """<script type="module">
    import { load, requestDevice } from "./wgtorch.js";
    const device = await requestDevice();
    await new Promise((done) => setTimeout(done, 10_000));  // The browser is still starting.
    console.log("<begin>");
    await new Promise((done) => setTimeout(done, 1000));
    console.log("<end>", await load("./", { device }).then(({ bytes }) => bytes.weights, String));
</script>"""


def program(megabytes: int) -> wgtorch.Program:
    builder, random = wgtorch.Builder(), np.random.default_rng(0)
    x = builder.input("x", (1, WIDTH))
    for _ in range(round(megabytes * 1e6 / (4 * WIDTH**2))):
        weight = builder.constant(random.random((WIDTH, WIDTH), np.float32))
        x = builder.call("aten.mm.default", x, weight)
    return builder.build([x])


def family(process: int) -> list[int]:
    files = Path(f"/proc/{process}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return [process, *(each for child in children for each in family(child))]


def kind(process: int) -> str:
    found = re.search(r"--type=([\w-]+)", Path(f"/proc/{process}/cmdline").read_text())
    return found[1] if found else "browser"


def resident(process: int, kind: str) -> int:
    """Bytes, without the files that it has mapped."""
    with suppress(OSError):
        status = Path(f"/proc/{process}/status").read_text()
        counted = "Anon" if kind == "gpu-process" else "Anon|Shmem"
        return 1024 * sum(map(int, re.findall(rf"Rss(?:{counted}):\s+(\d+)", status)))
    return 0


def visit(url: str, profile: Path) -> str:
    """No debugger drives it, since one may keep responses in the page's process."""
    command = ["chromium", *FLAGS, f"--user-data-dir={profile}", url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as browser:
        try:
            log = iter(browser.stderr or ())
            next(line for line in log if "<begin>" in line)
            kinds = {process: kind(process) for process in family(browser.pid)}
            peaks = dict(before := {each: resident(each, kinds[each]) for each in kinds})
            with ThreadPoolExecutor(1) as pool:
                end = pool.submit(next, (line for line in log if "<end>" in line))
                while not wait([end], 0.01).done:
                    peaks = {each: max(peaks[each], resident(each, kinds[each])) for each in kinds}
        finally:
            browser.terminate()
    grown = [(kinds[each], (peaks[each] - before[each]) / 1e6) for each in kinds]
    parts = ", ".join(f"{name} {size:.0f}" for name, size in grown if size >= 1)
    (outcome,) = re.findall('<end> (.*)"', end.result())
    beyond = sum(size for _, size in grown) - int(outcome) / 1e6
    return f"{outcome} bytes of weights. Growth in MB: {parts}. Beyond the weights: {beyond:.0f}"


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        site = Path(folder, "site")
        wgtorch.bundle(program(int(sys.argv[1]) if sys.argv[1:] else 500), site, demo=False)
        (site / "index.html").write_text(PAGE)
        with Server(site, port=0) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            for which in ("First", "Second"):
                print(f"{which} visit: {visit(server.url, Path(folder, 'profile'))}", flush=True)
            server.shutdown()


if __name__ == "__main__":
    main()
