"""JetMoE's experts, whose router turns the count of each one's tokens into a Python number."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wgtorch.exporter.custom_ops.experts import expert_linear
from wgtorch.exporter.generation.stand_ins.run import Run, instead_of


@instead_of("JetMoeTopKGating.forward")
def _route(run: Run, _: Any, router: Any, hidden_states: Tensor) -> Any:
    """The choices stay in the tokens' order, and each one's expert takes the counts' place."""
    logits = router.layer(hidden_states).float()
    best, experts = logits.topk(router.top_k, 1)
    choices = torch.arange(experts.numel(), device=experts.device)
    gates = best.softmax(1).type_as(hidden_states).flatten()
    return choices, choices // router.top_k, gates, experts.flatten(), logits


@instead_of("JetMoeParallelExperts.forward")
def _apply(run: Run, _: Any, layer: Any, inputs: Tensor, experts: Tensor) -> Any:
    return expert_linear(inputs, layer.weight, experts)
