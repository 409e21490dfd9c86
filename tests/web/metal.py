"""Runs Plans on the CPU, the way that Metal builds them: naga's MSL, compiled with fast maths.

Apple's compiler is a clang too. This shows what LLVM makes of a kernel once it may take every
float to be finite, and nothing about Apple's GPUs or their maths library.
"""

import ctypes
import json
import re
import subprocess
from pathlib import Path

import numpy as np

from tests.web.tools import tool
from wgtorch.runtime.compiler.weights import pack

HERE = Path(__file__).parent
MOST_BINDINGS = 16
REFERENCE = re.compile(r"(device|threadgroup|constant) ([\w:]+)(?: const)?& (\w+)")
FLOAT = re.compile(r"\b\d+(\.\d+(e-?\d+)?|e-?\d+)\b")


def translate(shaders):
    """Each shader's `msl` and `hlsl`, or naga's `error`."""
    command = [tool("node"), HERE / "naga.js"]
    done = subprocess.run(command, input=json.dumps(list(shaders)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def as_cpp(name, msl):
    """A shader in a namespace of its own, and a C function `name` that dispatches it."""
    entry = re.search(r"threadgroup\((\d+)\)\]\] kernel void main_\((.*?)\n\) {", msl, re.DOTALL)
    statics, arguments, bound = [], ["id", "lane"], 0
    for space, kind, variable in REFERENCE.findall(entry[2]):
        if space == "device" or variable == "sizes":
            arguments.append(f"*({kind}*)bindings[{bound}]")
            bound += 1
        else:
            statics.append(f"static {kind} {variable};")
            arguments.append(variable)
    # naga takes `arrayLength` from a structure of byte sizes. They follow the addresses here.
    lengths = "".join(
        f"_buffer_sizes.size{n} = (unsigned long)bindings[{MOST_BINDINGS + int(n)}];"
        for n in {*re.findall(r"_buffer_sizes\.size(\d+)", msl)}
    )
    # In MSL, a number with a point is a float.
    text = FLOAT.sub(r"\g<0>f", re.sub(r"#include.*|//.*|\[\[.*?\]\]", "", msl))
    return f"""
        namespace {{ namespace {name}_space {{
        #pragma clang attribute push(__attribute__((always_inline)), apply_to = function)
        {text}
        #pragma clang attribute pop
        __attribute__((noinline)) void entry(metal::uint3 id, unsigned lane, void** bindings) {{
            {" ".join(statics)} {lengths}
            main_({", ".join(arguments)});
        }}
        }} }}
        extern "C" void {name}(void** bindings, unsigned x, unsigned y, unsigned z) {{
            workgroup::dispatch({name}_space::entry, {entry[1]}, bindings, {{x, y, z}});
        }}
    """


class FastMaths:
    """Some shaders, compiled together into a library in `folder`."""

    def __init__(self, shaders, folder):
        clang = tool("clang")
        names = {shader: f"shader{n}" for n, shader in enumerate(dict.fromkeys(shaders))}
        translations = translate(names)
        assert [each["error"] for each in translations if each["error"]] == []
        source, code, library = (folder / f"shaders.{suffix}" for suffix in ("cpp", "o", "so"))
        source.write_text("".join(map(as_cpp, names.values(), (t["msl"] for t in translations))))
        # x86 would otherwise refine estimates of reciprocals, which makes NaN of zero and infinity.
        maths = ["-O2", "-ffast-math", "-mrecip=none", "-fno-strict-aliasing", "-fwrapv"]
        language = ["-std=c++17", "-w", "-fno-exceptions", "-include", HERE / "metal.h"]
        subprocess.run([clang, *maths, *language, "-fPIC", "-c", source, "-o", code], check=True)
        # Linked with fast maths, the library would turn off subnormals for this whole process.
        subprocess.run([clang, "-shared", code, "-lm", "-o", library], check=True)
        loaded = ctypes.CDLL(str(library))
        self._functions = {shader: loaded[name] for shader, name in names.items()}

    def run(self, plan, program, inputs):
        """The outputs of a float32 plan, at given sizes, whose shaders are among these."""
        buffers = [np.zeros(buffer.size, np.uint8) for buffer in plan.buffers]

        def elements(port):
            dtype = np.float32 if port.dtype.startswith("float") else np.int32
            return buffers[port.buffer].view(dtype)[: np.prod(port.shape, dtype=int)]

        for buffer, memory in zip(plan.buffers, buffers, strict=True):
            for weight in buffer.weights:
                memory[weight.offset :][: weight.size] = pack(weight, program).ravel().view("u1")
        for port, array in zip(plan.inputs, inputs, strict=True):
            elements(port)[:] = np.ravel(array)
        for dispatch in plan.dispatches:
            addresses = [buffers[b.buffer].ctypes.data + b.offset for b in dispatch.bindings]
            sizes = np.array(dispatch.sizes, np.int32)
            bindings = (ctypes.c_void_p * (2 * MOST_BINDINGS))(*addresses, sizes.ctypes.data)
            bindings[MOST_BINDINGS : MOST_BINDINGS + len(addresses)] = [
                each.size for each in dispatch.bindings
            ]
            self._functions[plan.shaders[dispatch.shader]](bindings, *dispatch.groups)
        assert not (plan.faults and buffers[-1].any()), "a kernel reported a fault"
        return [elements(port).reshape(port.shape).astype(port.dtype) for port in plan.outputs]
