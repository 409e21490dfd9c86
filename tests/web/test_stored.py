"""What a second visit downloads, and loading when the network or the store fails."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.compatibility.test_version_1 import STORED
from tests.tasks.programs import sentiment
from tests.web.firefox import in_every_browser
from tests.web.programs import classifier
from tests.web.test_player import script
from tests.web.visiting import halves, visit
from wgtorch import Builder, bundle
from wgtorch.web import store

HOST = """
    const { listStored, deleteStored, openBundle } = await import(`${url}wgtorch.js`);
    const asked = [];
    // What it has sent of weights, each as [first byte, count]. It cuts off after `room` bytes.
    const host = (room = Infinity) => async (file, init) => {
        const response = await fetch(file, { cache: "no-store" });
        if (!file.endsWith(".bin")) return asked.push(file.slice(url.length)) && response;
        if (!room) throw new TypeError("Failed to fetch");
        const start = Number(init.headers?.Range.match(/\\d+/)[0] ?? 0);
        const rest = new Uint8Array(await response.arrayBuffer()).slice(start);
        const parts = [rest.slice(0, room)], whole = parts[0].length === rest.length;
        room -= parts[0].length;
        asked.push([start, parts[0].length]);
        const pull = (stream) => {
            if (parts.length) stream.enqueue(parts.pop());
            else whole ? stream.close() : stream.error(new TypeError("reset"));
        };
        const body = new ReadableStream({ pull }, { highWaterMark: 0 });
        return new Response(body, { status: start ? 206 : 200 });
    };
    const answer = async (options) => {
        const model = await load(url, { fetch: host(), ...options });
        const [y] = await model.run([new Float32Array(256)]);
        model.destroy();
        return y[0];
    };
    const weights = () => asked.splice(0).filter(Array.isArray);
"""


@pytest.fixture
def publish(site, tmp_path, monkeypatch):
    """Adds up constants of 1 kB, each in a file of its own."""
    monkeypatch.setattr(store, "FILE_BYTES", 1024)

    def publish(*numbers):
        b = Builder()
        y = b.input("x", (256,))
        for number in numbers:
            y = b.call("aten.add.Tensor", y, b.constant(np.linspace(number, 0, 256, dtype="f4")))
        return site.publish(tmp_path.name, b.build([y]), name="sums", demo=False)

    return publish


@in_every_browser
def test_a_second_visit_needs_no_network_and_an_update_only_what_changed(page, publish):
    url = publish(1, 2, 4)
    body = """
        const first = [await answer(), weights().length], second = [await answer(), [...asked]];
        const offline = { fetch: () => Promise.reject(new TypeError("Failed to fetch")) };
        const refusing = { fetch: async () => new Response("", { status: 403 }) };
        const without = [await answer(offline), (await openBundle(url, offline)).offline];
        return [first, second, without, await failure(answer(refusing)), await listStored()];
    """
    first, second, without, refused, (before,) = script(page, url, HOST + body)
    assert (first, second, without) == ([7, 3], [7, ["bundle.json"]], [7, True])
    assert "HTTP 403" in refused
    assert (before["url"], before["name"]) == (url, "sums")

    publish(1, 2, 8)
    body = """
        const cut = await failure(answer({ fetch: host(0) }));
        const old = await answer({ fetch: () => Promise.reject(new TypeError("Failed to fetch")) });
        const updated = [await answer(), weights().length], [{ bytes }] = await listStored();
        const deleted = [await deleteStored(url), await listStored()];
        return [cut, old, updated, bytes, deleted, await answer(), weights().length];
    """
    cut, *rest = script(page, url, HOST + body)
    assert cut.startswith("download: ")
    assert rest == [7, [11, 1], before["bytes"], [True, []], 11, 3]


def test_a_cut_download_resumes_and_a_spoiled_copy_is_replaced(page, publish):
    body = """
        const seen = [await failure(answer({ fetch: host(600) })), weights()], counts = [];
        seen.push(await answer({ onProgress: (each) => counts.push(each) }), weights());
        const cache = await caches.open((await caches.keys())[0]);
        const zeros = new Uint8Array(1024);
        for (const key of await cache.keys()) await cache.put(key, new Response(zeros));
        return [...seen, await answer(), weights(), counts.at(-1)];
    """
    cut, *rest, progress = script(page, publish(5), HOST + body)
    assert cut.startswith("download: ")
    assert rest == [[[0, 600]], 5, [[600, 424]], 5, [[0, 1024]]]
    assert progress["loaded"] == progress["total"]


def test_a_store_that_is_unwanted_full_or_forbidden_costs_only_time(page, publish):
    body = """
        const seen = [await answer({ store: false }), await listStored()];
        Cache.prototype.put = () => Promise.reject(new DOMException("", "QuotaExceededError"));
        seen.push(await answer());
        const get = () => { throw new DOMException("", "SecurityError"); };
        Object.defineProperty(globalThis, "caches", { get });
        return [...seen, await answer(), await listStored(), await deleteStored(url)];
    """
    assert script(page, publish(3), HOST + body) == [3, [], 3, 3, [], False]


def test_an_update_that_does_not_fit_leaves_the_old_version_to_work_offline(page, publish):
    assert script(page, publish(1), f"{HOST} return answer();") == 1
    body = """
        const { put } = Cache.prototype;
        Cache.prototype.put = async function (key, response) {
            const size = response.headers.get("Content-Length");
            if (size !== "1024") return put.call(this, key, response);
            throw new DOMException("", "QuotaExceededError");
        };
        return [await answer(), await answer({ fetch: () => Promise.reject(new TypeError()) })];
    """
    assert script(page, publish(2), HOST + body) == [2, 1]


def test_progress_and_the_stated_download_count_every_file(page, site):
    stated = bundle(sentiment(), site.root / "counted").downloads["fp32"]
    held, url = [], f"{site.url}counted/"
    page.route("**/tokenizers.js", lambda route: held.append(route))
    page.goto(url)
    page.wait_for_selector("#stall:has-text('Waiting for the network')")
    assert float(page.get_attribute("#progress", "value")) < 1
    held[0].continue_()
    page.wait_for_selector("body[data-state=ready]")
    fetched = dict(
        page.evaluate("performance.getEntries().map((e) => [e.name, e.decodedBodySize])")
    )
    assert stated == pytest.approx(sum(filter(None, fetched.values())), rel=0.1)

    body = """
        let last;
        await (await import(`${url}pipeline.js`)).pipeline(url, { onProgress: (p) => last = p });
        return [last.loaded, last.total];
    """
    data = sum(size for name, size in fetched.items() if "/data/" in name)
    assert script(page, url, body) == [data, data]


def test_the_page_works_without_its_sample_and_with_the_first_releases_manifest(
    page, site, tmp_path
):
    (sample := tmp_path / "a.png").write_bytes(halves((255, 0, 0), (255, 0, 0)))
    url = site.publish("sampled", classifier(), sample=sample)
    page.route("**/*.png", lambda route: route.abort())
    visit(page, url)
    assert page.is_visible("#picture-choose")
    shutil.copytree(STORED / "bundle/data", site.root / "sampled/data", dirs_exist_ok=True)
    manifest = shutil.copy(STORED / "bundle/bundle.json", site.root / "sampled")
    visit(page, url)
    assert page.text_content("h1") == json.loads(Path(manifest).read_bytes())["name"]
