"""What to tell a user whose installation lacks an optional dependency."""

from wgtorch.errors import WgtorchError

_EXTRAS = {
    "torch": "export",
    "diffusers": "models",
    "executorch": "executorch",
    "peft": "models",
    "starlette": "serve",
    "uvicorn": "serve",
    "sentence_transformers": "models",
    "timm": "models",
    "transformers": "models",
}


def explain_missing(error: ModuleNotFoundError) -> WgtorchError | None:
    """The advice for a failed import, if one of wgtorch's extras brings that module."""
    package = (error.name or "").partition(".")[0]
    if package not in _EXTRAS:
        return None
    return WgtorchError(
        f"this needs {package}, which is not installed. Run `pip install {package}`, "
        f'or `pip install ".[{_EXTRAS[package]}]"` in a checkout of wgtorch'
    )
