"""Everything that the runtime changes outside its own objects, and why each change is needed.

The caller's own wgpu objects behave as without wgtorch, which tests/runtime/test_process.py holds.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import cffi.cparser  # type: ignore[import-untyped]
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from wgtorch.errors import WgtorchError


class _TypeParser(cffi.cparser.Parser):  # type: ignore[misc]
    """cffi's parser, without the C parser and the lock that cffi shares across the process.

    cffi takes that lock just before a `try`, where Ctrl-C leaves it held for ever. The one `FFI`
    that uses this class has a lock of its own.
    """

    _parse = types.FunctionType(
        cffi.cparser.Parser._parse.__code__,
        vars(cffi.cparser)
        | {"lock": None, "_get_parser": functools.cache(cffi.cparser.pycparser.CParser)},
    )


def _replace(owner: Any, name: str, value: Any) -> None:
    getattr(owner, name)  # A target that has moved is an AttributeError, and not a patch in vain.
    setattr(owner, name, value)


def parse_types_quickly(ffi: Any) -> None:
    """Give the same types, from only the declarations that they name.

    cffi parses all 430 of wgpu's typedefs again for each new type name: 0.5 s of every start.
    """

    def parse_type(text: str) -> Any:
        parser, words = _TypeParser(), set(re.findall(r"\w+", text))
        declared = ffi._parser._declarations.items()
        parser._declarations = {name: kind for name, kind in declared if name.split()[-1] in words}
        return parser.parse_type(text)

    _replace(ffi._parser, "parse_type", parse_type)


@contextlib.contextmanager
def quiet_without_a_desktop() -> Iterator[None]:
    """While a driver starts. Mesa looks for Wayland, and prints errors if this is not set.

    It must be a folder: some builds of Mesa 26 make a file there, and crash if they cannot.
    """
    missing = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    try:
        if missing:
            os.environ["XDG_RUNTIME_DIR"] = os.environ.get("TMPDIR", "/tmp")
        yield
    finally:
        if missing:
            os.environ.pop("XDG_RUNTIME_DIR", None)


def leave_out_opengl() -> None:
    """Mesa's OpenGL makes its LLVM global, and importing triton (torch.export does) then crashes.

    wgpu has one instance for the process. A caller who has made it first keeps it as it is.
    """
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])


def protect(buffer: wgpu.GPUBuffer) -> None:
    """For a Runner's own buffer. Commands encoded ahead name it, and would abort without it."""
    _replace(buffer, "destroy", _refuse_to_destroy)


def unprotect(buffer: wgpu.GPUBuffer) -> None:
    vars(buffer).pop("destroy", None)


def _refuse_to_destroy() -> None:
    raise WgtorchError("this buffer belongs to a Runner: close the Runner to free it")


def disown() -> None:
    """In a forked child on Linux, which has its parent's GPU objects but not the driver's threads.

    Releasing those objects would hang. The driver's exit handlers crash (Mesa) or hang (NVIDIA).
    C runs the newest handler first, so these two flush its streams and exit, status intact.
    """
    _replace(wgpu.GPUObjectBase, "__del__", lambda self: None)
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc.on_exit(libc.fcloseall, None)
