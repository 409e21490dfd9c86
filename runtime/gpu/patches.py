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
import threading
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


def allow_experiments(extras: Any) -> None:
    """Dawn hides matrix units, and f16 on NVIDIA. It too has one instance for the process."""
    with contextlib.suppress(RuntimeError):
        toggles = ["allow_unsafe_apis", "vulkan_enable_f16_on_nvidia"]
        extras.set_instance_extras(backends=["Primary"], enable_toggles=toggles)


@contextlib.contextmanager
def without_native_warnings() -> Iterator[None]:
    """While Dawn lists adapters. It prints each limit that it lowers, and cannot be told not to."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # A process may have no stderr.
            undo.callback(os.close, kept := os.dup(2))
            undo.callback(os.dup2, kept, 2)
            os.dup2(undo.enter_context(open(os.devnull, "wb")).fileno(), 2)
        yield


class _OwnErrors(threading.local):
    """As much of a list as wgpudawn uses, with other items in each thread."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self.clear = self._items.clear

    def append(self, error: tuple[str, str]) -> None:
        """A lost device should be silent, as WebGPU says: its error could meet another's call."""
        if not error[1].startswith("[Device] is lost"):
            self._items.append(error)

    def __bool__(self) -> bool:
        return bool(self._items)

    def __getitem__(self, index: slice) -> list[Any]:
        return self._items[index]


def keep_errors_in_their_threads(api: Any) -> None:
    """wgpudawn raises an error in whichever thread calls next, so a failed submit could pass."""
    _replace(api.error_handler, "pending", _OwnErrors())
    api.libf._make_function_copies(api.lib)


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
    for package in filter(None, (wgpu, sys.modules.get("wgpudawn"))):
        _replace(package.GPUObjectBase, "__del__", lambda self: None)
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc.on_exit(libc.fcloseall, None)
