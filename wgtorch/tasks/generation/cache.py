"""Which tokens the KV cache holds, and how many of them the next prompt can reuse."""

from __future__ import annotations

from collections.abc import Sequence

from wgtorch.program.generation import RopeSwitch


class Cached:
    def __init__(self, switch: RopeSwitch | None) -> None:
        self.tokens: list[int] = []
        self._switch, self._long = switch, False

    def reusable(self, prompt: Sequence[int]) -> int:
        """The last token is always run, since its logits are not kept."""
        if self._is_long(prompt) != self._long:  # The keys were rotated by the other factors.
            return 0
        pairs = enumerate(zip(self.tokens, prompt[:-1], strict=False))
        return next((n for n, (a, b) in pairs if a != b), min(len(self.tokens), len(prompt) - 1))

    def begin(self, prompt: Sequence[int]) -> int:
        """Keep only what the prompt reuses, and return how much that is."""
        self.tokens, self._long = list(prompt[: self.reusable(prompt)]), self._is_long(prompt)
        return len(self.tokens)

    def stretches(self, length: int, count: int) -> list[int]:
        """How `count` tokens after `length` divide. Each stretch begins as a new prompt does."""
        before = self._switch.length + 1 - length if self._switch and self._switch.rereads else 0
        return [before, count - before] if 0 < before < count else [count]

    def _is_long(self, prompt: Sequence[int]) -> bool:
        return self._switch is not None and len(prompt) > self._switch.length
