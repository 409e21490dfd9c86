"""The one exception that users catch."""


class WgtorchError(Exception):
    """Something that the user can put right. The message names the cause."""


def require(condition: object, message: str) -> None:
    """Raise a `WgtorchError` unless the condition holds."""
    if not condition:
        raise WgtorchError(message)
