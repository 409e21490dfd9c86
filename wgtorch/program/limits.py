"""How large a program may be. docs/reference/limits.md lists these figures.

They lie far above real use, and are checked before the work that they bound.
"""

from wgtorch.errors import WgtorchError

JSON_BYTES = 2**26
JSON_CONTAINERS = 4_000_000
"""Arrays and objects in the file. Parsed, each takes up to forty times its size as text."""
NESTING = 64
PROGRAMS = 64
CALLS = 100_000
VALUES = 1_000_000
LIST_ITEMS = 65_536
ARGUMENTS = 4_000_000
"""Over all calls, list items included: calls may share one long list."""
RANK = 8
SIZES = 16
TENSOR_ELEMENTS = 2**31 - 1
"""Kernels index with 32-bit integers."""
TENSOR_BYTES = 2**32
TOTAL_BYTES = 2**35
"""Constants, pools and unpooled tensors together. It also bounds the weights file."""


def check_limit(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        shown = f"{amount:,}" if amount < 10**30 else "more than 1e30"
        raise WgtorchError(f"{what} is {shown}, over the limit of {limit:,}")
