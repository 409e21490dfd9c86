"""Whole models in browsers, each as one bundle over its range of sizes, against eager torch."""

import numpy as np
import pytest

from tests.exporter.varying_models import MODELS, build

QUICK = [("minilm", False)]

LOAD = """async ([url, options]) => {
    globalThis.model = await (await import(`${url}wgtorch.js`)).load(url, options);
}"""

# Tensors of millions of elements go through files. Whatever an earlier run left is made NaN.
RUN = """async ([url, step, shapes]) => {
    const read = async (name) =>
        new Float32Array(await (await fetch(`${url}${step}-${name}`)).arrayBuffer());
    const { plan, buffers } = (await import(`${url}player/load.js`)).engineOf(model);
    for (const [index, { role, size }] of plan.buffers.entries()) {
        if (role === "weights") continue;
        model.device.queue.writeBuffer(buffers[index], 0, new Uint8Array(size).fill(255));
    }
    const inputs = shapes.map(async (shape, n) => ({ data: await read(`input${n}`), shape }));
    const [y] = await model.run(await Promise.all(inputs));
    const expected = await read("expected");
    const norm = (values) => Math.sqrt(values.reduce((sum, value) => sum + value ** 2, 0));
    const error = norm(expected.map((value, n) => y[n] - value)) / norm(expected);
    return [y.shape, y.length, error];
}"""


def errors(page, site, name, subject, points, **options):
    """The relative L2 error at each point, from one loaded model."""
    url = site.publish(name, subject.export(), demo=False)
    page.evaluate(LOAD, [url, options])
    for step, sizes in enumerate(points):
        inputs = subject.inputs(**sizes)
        expected = subject.expected(inputs)
        files = {f"input{n}": each for n, each in enumerate(inputs)} | {"expected": expected}
        for file, tensor in files.items():
            np.asarray(tensor, np.float32).tofile(site.root / name / f"{step}-{file}")
        shapes = [list(tensor.shape) for tensor in inputs]
        shape, length, error = page.evaluate(RUN, [url, step, shapes])
        assert (tuple(shape), length) == (expected.shape, expected.size), sizes
        yield sizes, error
    page.evaluate("() => model.destroy()")


def cases():
    """Every tiny model on both kinds of kernel. One of those runs by default."""
    for name in MODELS:
        for browser, software in (("chromium", True), ("chromium", False), ("firefox", False)):
            quick = browser == "chromium" and (name, software) in QUICK
            yield pytest.param(browser, name, software, marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize(("page", "name", "software"), list(cases()), indirect=["page"])
def test_tiny_models_match_eager_at_every_size(page, site, name, software):
    subject = build(name, "tiny")
    points = subject.points(joint=True)
    for sizes, error in errors(page, site, f"tiny-{name}", subject, points, software=software):
        assert error < 1e-5, sizes


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_full_models_match_eager_at_every_size(page, site, name):
    """Each size is at its largest in turn: all at once would take a software adapter too long."""
    subject = build(name, "pretrained")
    found = list(errors(page, site, f"full-{name}", subject, subject.points()))
    print(*found, sep="\n")
    assert all(error < 1e-5 for _, error in found)
