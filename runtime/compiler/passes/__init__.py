"""Patterns of calls that one kernel can do together.

A pass reads the program and offers another way to lower the last call of each pattern that it
finds. The earlier calls stay, and are dropped like any other work once nothing reads them.
"""

from __future__ import annotations

from wgtorch.runtime.compiler.passes.attention import fuse_attention
from wgtorch.runtime.compiler.passes.chain import Pass
from wgtorch.runtime.compiler.passes.concatenation import extend_concatenation
from wgtorch.runtime.compiler.passes.gating import fuse_gate, fuse_output_gate
from wgtorch.runtime.compiler.passes.normalisation import fuse_rms_norm
from wgtorch.runtime.compiler.passes.padding import absorb_padding
from wgtorch.runtime.compiler.passes.rotation import fuse_partial_rotation, view_rotated_halves
from wgtorch.runtime.compiler.passes.siblings import join_siblings

PASSES: tuple[Pass, ...] = (
    fuse_attention,
    fuse_rms_norm,
    fuse_gate,
    fuse_output_gate,
    view_rotated_halves,
    fuse_partial_rotation,
    extend_concatenation,
    absorb_padding,
    join_siblings,
)
"""The first that makes an offer for a call has it."""
