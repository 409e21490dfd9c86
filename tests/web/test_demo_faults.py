"""The demo page when downloads fail, prompts go unanswered and buttons are pressed out of turn."""

import functools
import http.server
import threading

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import wgtorch
from tests.tasks.programs import unlabelled
from tests.web import programs
from tests.web.visiting import choose, drop, halves, on_a_phone, scores, settle, visit

RED = halves((255, 0, 0), (255, 0, 0))
LONG_LABEL = "a label that is far too long for one line of a card, and must all be read"
CAMERA = """(answered) => {
    const devices = navigator.mediaDevices, ask = devices.getUserMedia.bind(devices);
    const answer = new Promise((done) => { window.allow = done; });
    if (answered) allow();
    window.streams = [];
    devices.getUserMedia = async (wish) => {
        await answer;
        return streams[streams.push(await ask(wish)) - 1];
    };
}"""
ALL_OFF = "streams.length && streams.every((stream) => !stream.active)"


@pytest.fixture(scope="module")
def url(site):
    both = [programs.classifier(dtype, [LONG_LABEL, "green", "blue"]) for dtype in ("f4", "f2")]
    return site.publish("faults", both, references=[*map(wgtorch.record_references, both)])


@pytest.mark.parametrize(
    ("file", "cause"), [("*.bin", "HTTP 404"), ("looking.js", "code"), ("page.js", "code")]
)
def test_a_failed_download_is_explained_until_it_is_retried(page, url, file, cause):
    page.route(f"**/{file}", lambda route: route.fulfill(status=404))
    page.goto(url)
    page.wait_for_selector("body[data-state=failed]")
    drop(page, RED)
    expect(page.locator("#error")).to_contain_text(cause)
    expect(page.locator("#advice")).to_contain_text("Check your connection")
    assert page.text_content("h1") == "The model did not load"
    page.unroute_all()
    with page.expect_navigation():
        page.click("text=Retry")
    settle(page)
    assert page.is_hidden("#retry")


def test_a_browser_without_webgpu_is_told_what_to_do(context, url):
    with context.new_page() as page:
        page.add_init_script("delete Navigator.prototype.gpu")
        page.goto(url)
        expect(page.locator("#error")).to_contain_text("WebGPU is not available")
        expect(page.locator("#advice")).to_contain_text("Use a recent")
        expect(page.locator("#retry")).to_be_visible()


def test_a_bad_file_in_the_cache_is_fetched_again(page, site, url):
    served = []

    class Host(http.server.SimpleHTTPRequestHandler):
        """It lets files be cached, and spoils the weights the first time."""

        def copyfile(self, source, destination):
            content, weights = source.read(), self.path.endswith(".bin")
            spoiled = weights and not served
            served.extend([self.path] * weights)
            destination.write(content[::-1] if spoiled else content)

        def end_headers(self):
            self.send_header("Cache-Control", "max-age=9999")
            super().end_headers()

    handler = functools.partial(Host, directory=site.root / "faults")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            for _ in range(2):
                visit(page, f"http://127.0.0.1:{server.server_port}/")
                assert served.count(served[0]) == 2
        finally:
            server.shutdown()


def test_the_camera_always_stops(page, url):
    visit(page, url)
    page.evaluate(CAMERA, True)
    page.evaluate("camera.click(), camera.click()")
    page.wait_for_selector("text=Stop camera")
    choose(page, b"no picture")
    expect(page.locator("#error")).to_contain_text("cannot read a.png")
    page.click("text=Stop camera")
    page.wait_for_function(ALL_OFF)
    assert page.evaluate("streams.length") == 1

    for busy in ("#verify", "#benchmark"):
        page.click("text=Start camera")
        page.wait_for_selector("text=Stop camera")
        # Both in one turn of the event loop, so that the work cannot have ended.
        state = page.evaluate(f"""() => {{
            document.querySelector("{busy}").click();
            camera.click();
            return [document.body.dataset.state, camera.matches(":disabled, [aria-disabled]")];
        }}""")
        assert state == ["busy", False]
        assert page.evaluate(ALL_OFF)
        settle(page)


def test_the_page_works_while_the_camera_prompt_is_unanswered(page, url):
    visit(page, url)
    page.evaluate(CAMERA, False)
    page.click("#camera")
    page.click("#verify")
    expect(page.locator("#verdict")).to_contain_text("match PyTorch")
    choose(page, RED)
    assert scores(page)[0] == (LONG_LABEL, "96.5%")
    # The file came later, so it wins.
    page.evaluate("allow()")
    page.wait_for_function(ALL_OFF)


def test_on_a_phone_nothing_is_cut_off_and_failures_are_in_view(page, url):
    with on_a_phone(page):
        visit(page, url)
        choose(page, RED)
        label = page.locator("#scores span").first
        assert label.evaluate("(span) => span.scrollWidth <= span.clientWidth")
        page.route("**/data/*", lambda route: route.abort())
        page.click("#verify")
        expect(page.locator("#error")).to_contain_text("Could not download")
        assert page.evaluate("scrollY") > 100
        expect(page.locator("#error")).to_be_in_viewport(ratio=1)

        page.unroute_all()
        page.evaluate("GPUComputePassEncoder.prototype.dispatchWorkgroups = () => {}")
        page.evaluate("scrollTo(0, 0), verify.click()")
        expect(page.locator("#verdict")).to_contain_text("First difference")
        expect(page.locator("#verdict-note")).to_be_in_viewport(ratio=1)


def test_the_benchmark_has_realistic_inputs_and_its_time_goes_with_its_precision(page, url):
    visit(page, url)
    spy = """() => {
        const { writeBuffer } = GPUQueue.prototype;
        GPUQueue.prototype.writeBuffer = function (buffer, offset, data, ...rest) {
            if (data instanceof Float32Array) window.written = [...data];
            writeBuffer.call(this, buffer, offset, data, ...rest);
        };
        const now = performance.now.bind(performance);
        performance.now = () => 20 * now();
    }"""
    page.evaluate(spy)
    for button in ("#benchmark", "#precisions >> text=fp16"):
        page.press(button, "Enter")
        settle(page)
        expect(page.locator(button)).to_be_focused()
        if button == "#benchmark":
            assert "made-up inputs" in page.text_content("#benchmark-result")
            assert float(page.text_content("#inference")) > 0
    assert np.std(page.evaluate("written")) > 0.5
    assert page.text_content("#inference") == "\N{EN DASH}"
    choose(page, RED)
    page.evaluate("inference.textContent = 'old'")
    page.click("#precisions >> text=fp32")
    settle(page)
    assert float(page.text_content("#inference")) > 0


def test_the_benchmark_waits_for_the_fastest_kernels(page, url):
    visit(page, url)
    script = """async (url) => {
        const { session } = await import(`${url}demo/page.js`);
        const run = () => Promise.reject(new Error("timed too early"));
        const optimised = Promise.reject(new Error("waited"));
        optimised.catch(() => {});
        session.model = { ...session.model, run, optimised };
        const { benchmark } = await import(`${url}demo/panels.js`);
        return benchmark().catch(({ message }) => message);
    }"""
    assert page.evaluate(script, url) == "waited"


def test_an_infinite_score_is_explained_and_leaves_no_labels(page, site):
    def inverse(b, y):
        return b.call("aten.reciprocal.default", b.call("aten.mean.dim", y, [2, 3], False))

    visit(page, site.publish("infinite", programs.mixer(np.eye(3), then=inverse), view="labels"))
    choose(page, halves((9, 9, 9), (9, 9, 9)))
    assert len(scores(page)) == 3
    choose(page, RED)
    assert "NaN or infinity" in page.text_content("#error")
    assert scores(page) == []


def test_no_view_is_guessed_from_a_shape(tmp_path):
    assert wgtorch.bundle(unlabelled(), tmp_path).view is None
    assert wgtorch.bundle(programs.classifier(), tmp_path).view == "labels"


@pytest.mark.slow
def test_norms_cause_no_remark_on_near_ties(page, site):
    torch.manual_seed(0)
    norms = torch.nn.InstanceNorm2d(4, affine=True), torch.nn.GroupNorm(2, 4)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), *norms).eval()
    program = wgtorch.export(module, torch.randn(1, 3, 8, 8))
    visit(page, site.publish("norms", program, references=[wgtorch.record_references(program)]))
    page.click("#verify")
    expect(page.locator("#verdict")).to_contain_text("All ")
    assert "tie" not in page.text_content("#verdict-note")


CONTRASTS = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    const luminance = (...layers) => {
        for (pen.fillStyle of layers) pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((level) =>
            level <= 10 ? level / 3294.6 : ((level / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (node) =>
        node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
    const hasText = (node) => [...node.childNodes].some((each) => each.data?.trim());
    return [...document.body.querySelectorAll("*")].filter(hasText).map((node) => {
        const ratio = luminance(getComputedStyle(node).color) / luminance(...behind(node));
        return [Math.max(ratio, 1 / ratio), node.textContent];
    });
}"""


def test_all_text_has_the_contrast_that_wcag_asks(page, url):
    visit(page, url)
    page.evaluate("verdict.textContent = advice.textContent = 'text'")
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        found = page.evaluate(CONTRASTS)
        assert len(found) > 40
        assert [text for ratio, text in found if ratio < 4.5] == []
