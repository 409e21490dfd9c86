"""The one exception that users catch, and the one warning that they may want to filter."""


class WgtorchError(Exception):
    """Something that the user can put right. The message names the cause."""


class SoftwareAdapterWarning(UserWarning):
    """The chosen adapter runs on the CPU."""


def require(condition: object, message: str) -> None:
    """Raise a `WgtorchError` unless the condition holds."""
    if not condition:
        raise WgtorchError(message)
