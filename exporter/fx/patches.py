"""Everything that export changes in torch and transformers while it works, and why."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _meta_registrations
from torch._export import utils as export_utils
from torch.fx.experimental import _config as shape_settings

from wgtorch.interpreter import collecting_rarely


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute for a while."""
    if not hasattr(owner, name):
        raise AttributeError(f"wgtorch patches {name}, which this version of its library lacks")
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without torch's logs, which repeat as tracebacks the errors that it goes on to raise."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield


@contextlib.contextmanager
def for_export() -> Iterator[None]:
    # torch lists its C++ operators again for each namespace, in a fifth of a small export's time.
    list_once = functools.cache(export_utils._materialize_cpp_cia_ops)
    with (
        quietly(),
        collecting_rarely(),
        patched(export_utils, "_materialize_cpp_cia_ops", list_once),
        # Like any other assertion, a distribution's check of its arguments is dropped.
        patched(torch.distributions.Distribution, "_validate_args", False),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)  # Or an LSTM decomposes to an opaque CPU kernel.
        yield


@contextlib.contextmanager
def for_varying_sizes(varying: bool = True) -> Iterator[None]:
    """Otherwise torch takes every length for 2 or more, and keeps no note of it."""
    with contextlib.ExitStack() as stack:
        if varying:
            stack.enter_context(patched(shape_settings, "backed_size_oblivious", True))
            stack.enter_context(
                patched(_meta_registrations, "pooling_output_shape_pad_lr", _pooled)
            )
            stack.enter_context(_depth_anything_at_any_size())
        yield


@contextlib.contextmanager
def _depth_anything_at_any_size() -> Iterator[None]:
    """Its head takes `int` of the sides, and its backbone branches on them outside `torch.jit`."""
    with contextlib.ExitStack() as stack:
        if head := sys.modules.get("transformers.models.depth_anything.modeling_depth_anything"):
            vars(head)["int"] = torch.sym_int
            stack.callback(vars(head).pop, "int", None)
        if backbone := sys.modules.get("transformers.models.dinov2.modeling_dinov2"):
            embeddings = backbone.Dinov2Embeddings
            interpolate = embeddings.interpolate_pos_encoding

            def always(*args: Any, **kwargs: Any) -> Any:
                with patched(torch.jit, "is_tracing", lambda: True):
                    return interpolate(*args, **kwargs)

            stack.enter_context(patched(embeddings, "interpolate_pos_encoding", always))
        yield


def _pooled(length: Any, taps: int, left: int, right: int, stride: int, gap: int, up: bool) -> Any:
    """With `ceil_mode`, torch's shape rule branches on whether the last window starts inside."""
    slack = right - gap * (taps - 1) - 1
    return (length + left + (min(slack + stride - 1, -1) if up else slack)) // stride + 1


def watch_guards(environment: Any, note: Callable[[Any], object]) -> None:
    """For one trace's `ShapeEnv`, which does not record who asked for a guard."""

    class Watched(list[Any]):
        def append(self, guard: Any) -> None:
            note(guard.expr)
            super().append(guard)

    environment.guards = Watched(environment.guards)


@contextlib.contextmanager
def transformers_implementation(root: torch.nn.Module, part: str, choice: str) -> Iterator[None]:
    """Choose how every transformers model in a module computes its `"attn"` or `"experts"`."""
    library = sys.modules.get("transformers")
    # Version 4 has no such choice for experts, and its models export as any module does.
    kind = library.PreTrainedConfig if library and library.__version__[:2] != "4." else ()
    with contextlib.ExitStack() as stack:
        for module in root.modules():
            if isinstance(config := getattr(module, "config", None), kind):
                stack.enter_context(patched(config, f"_{part}_implementation_internal", choice))
        yield
