"""What a visitor does on the demo page."""

import contextlib
import io

import numpy as np
from PIL import Image

HOSTILE = '<img src=x onerror="window.hacked=1"></script>&amp;'
# Every run then waits until `release()`.
HOLD = """() => {
    const { mapAsync } = GPUBuffer.prototype, gate = Promise.withResolvers();
    window.release = gate.resolve;
    GPUBuffer.prototype.mapAsync = async function (...range) {
        await Promise.all([mapAsync.apply(this, range), gate.promise]);
    };
}"""


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file, "PNG")
    return file.getvalue()


def halves(left, right, height=32, width=64):
    return png(np.broadcast_to(np.repeat([left, right], width // 2, 0), (height, width, 3)))


def settle(page):
    page.wait_for_selector("body:is([data-state=ready], [data-state=failed])")
    assert page.text_content("#error") == ""


def visit(page, url):
    page.goto(url)
    settle(page)


def choose(page, content, picker="#picture-file", name="a.png"):
    page.set_input_files(picker, {"name": name, "mimeType": "", "buffer": content})
    page.wait_for_selector("body[data-state=ready]")


def drop(page, content):
    script = """(bytes) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped"));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.evaluate(script, list(content))


def scores(page):
    cells = page.locator("#scores span").all_text_contents()
    return list(zip(cells[::2], cells[1::2], strict=True))


@contextlib.contextmanager
def resized(page, width, height):
    laptop = page.viewport_size
    page.set_viewport_size({"width": width, "height": height})
    try:
        yield
    finally:
        page.set_viewport_size(laptop)


def on_a_phone(page):
    return resized(page, 360, 560)
