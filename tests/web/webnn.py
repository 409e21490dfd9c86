"""A browser that offers WebNN, and the operator tests' cases in it."""

import base64
import contextlib
import json
import os

import numpy as np
import pytest

from tests.operators.harness import assert_close
from wgtorch.errors import WgtorchError
from wgtorch.web.store import Store
from wgtorch.web.webnn import add_graph

FLAGS = [
    "--enable-features=WebMachineLearningNeuralNetwork,Vulkan",
    "--disable-background-networking",
]
REPLAY = """async ([url, graph, files, inputs, shapes]) => {
    const { Engine } = await import(url + "player/webnn/engine.js");
    const { checkLimits } = await import(url + "player/webnn/replay.js");
    graph = JSON.parse(graph);
    const arrays = graph.arrays.sizes.map((size) => new Uint8Array(size));
    for (const { file, copies } of graph.arrays.transfers) {
        const bytes = Uint8Array.fromBase64(files[file.path]);
        for (const [from, n, at, size] of copies)
            arrays[n].set(bytes.subarray(from, from + Math.min(size, arrays[n].length - at)), at);
    }
    const engine = new Engine(await navigator.ml.createContext(), graph);
    try {
        checkLimits(graph, engine.wanted, engine.context.opSupportLimits());
        await engine.start(arrays);
        const typed = inputs.map((text, n) => new (graph.inputs[n].dtype.startsWith("float")
            ? Float32Array : Int32Array)(Uint8Array.fromBase64(text).buffer));
        return (await engine.run(typed.map((data, n) => ({ data, shape: shapes[n] }))))
            .map(({ buffer, shape }) => [new Uint8Array(buffer).toBase64(), shape]);
    } catch (error) {
        if (error.name !== "WgtorchError") throw error;
        return error.message;
    } finally {
        engine.destroy();
    }
}"""


@contextlib.contextmanager
def open_tab(browser_type, more=()):
    path = os.environ.get("WGTORCH_WEBNN_BROWSER")
    if not path:
        pytest.skip("WGTORCH_WEBNN_BROWSER names no browser that offers WebNN")
    browser = browser_type.launch(executable_path=path, args=[*FLAGS, *more])
    with contextlib.closing(browser):
        yield browser.new_page()


def _words(dtype):
    return np.float32 if np.dtype(dtype).kind == "f" else np.int32


def replay(tab, url, program, inputs, float16=False):
    """The outputs, with no WebGPU plan made. `url` is that of any bundle with WebNN's code."""
    store = Store()
    record = add_graph(store, program, None)
    store.pack()
    form = (float16 and record()["float16"]) or record()
    graph = store.files.pop(form["graph"]["path"]).decode()
    files = {path: base64.b64encode(content).decode() for path, content in store.files.items()}
    given = [base64.b64encode(x.astype(_words(x.dtype)).tobytes()).decode() for x in inputs]
    results = tab.evaluate(REPLAY, [url, graph, files, given, [x.shape for x in inputs]])
    if isinstance(results, str):
        raise WgtorchError(results)
    ports = json.loads(graph)["outputs"]
    return [
        np.frombuffer(base64.b64decode(text), _words(port["dtype"])).reshape(shape)
        for (text, shape), port in zip(results, ports, strict=True)
    ]


def outcome(tab, url, case, precision):
    """Whether a case is "right", "coarse" or "refused". A wrong one raises."""
    program, inputs, arrays = case.build(precision)
    try:
        actual = replay(tab, url, program, inputs)
    except WgtorchError:
        return "refused"
    verdict = "right"
    for index, got, wanted in zip(program.output_ids, actual, case.expected(arrays), strict=True):
        storage = "float16" if program.tensor(index).dtype == "float16" else "float32"
        got = got if wanted.dtype.kind == "f" else got.astype(wanted.dtype)
        try:
            assert_close(got, wanted, storage, case.floor, str(case))
        except AssertionError:
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)
            verdict = "coarse"
    return verdict
