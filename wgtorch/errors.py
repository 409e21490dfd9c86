"""The one exception that users catch, and how their mistakes are told from our bugs."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_MODEL_LIBRARIES = {
    *("torch", "torchao", "executorch", "transformers", "sentence_transformers", "timm"),
    *("diffusers", "peft", "huggingface_hub", "safetensors"),
}


class WgtorchError(Exception):
    """Something that the user can put right. The message names the cause."""


class DeviceError(WgtorchError):
    """The driver failed, or a kernel met a fault as it ran."""


class SoftwareAdapterWarning(UserWarning):
    """The chosen adapter runs on the CPU."""


def require(condition: object, message: str) -> None:
    """Raise a `WgtorchError` unless the condition holds."""
    if not condition:
        raise WgtorchError(message)


def call_foreign(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's code, or pass on a call that it made. A failure is then no bug of ours."""
    return function(*args, **kwargs)


def raise_if_bug(error: Exception) -> None:
    """It is one unless the last thing that wgtorch did was to call a model or its library."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
    last = max(at for at, package in enumerate(packages) if package == "wgtorch")
    in_library = _MODEL_LIBRARIES.intersection(packages[last + 1 : last + 2])
    foreign = in_library or frames[last].f_code is call_foreign.__code__
    if not (foreign or isinstance(error, WgtorchError)):
        raise error


@contextlib.contextmanager
def refusing(explain: Callable[[Exception], str | WgtorchError]) -> Iterator[None]:
    """Turn a failure of a model or its library into a `WgtorchError`. A bug of ours passes."""
    try:
        yield
    except WgtorchError:
        raise
    except Exception as error:
        raise_if_bug(error)
        refusal = explain(error)
        raise (WgtorchError(refusal) if isinstance(refusal, str) else refusal) from error
