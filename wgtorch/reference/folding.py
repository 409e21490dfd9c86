"""Computes in torch what depends on no input, as export does for a model whose shapes are fixed."""

from __future__ import annotations

from dataclasses import replace

from wgtorch.program.model import Program, Tensor
from wgtorch.program.passes import remove_dead_code
from wgtorch.reference.evaluation import evaluate_call
from wgtorch.reference.flow import Flow


def folded(program: Program) -> Program:
    """A specialised program still has the calls that made its positions and masks from sizes.

    Their results become constants. The memory plan is left for the caller to restore.
    """
    known, values, chain = Flow(program).constants, list(program.values), []
    for position, call in enumerate(program.chain):
        if call.name == "et_vk.prepack.default" or not known.keys() >= {*program.reads(call)}:
            chain.append(call)
            continue
        results = evaluate_call(program, position, known)
        for index, array in zip(program.writes(call), results, strict=True):
            known[index], declared = array, program.tensor(index)
            data = array.astype(declared.dtype)
            data.flags.writeable = False
            values[index] = Tensor(declared.shape, declared.dtype, data)
    return remove_dead_code(replace(program, values=tuple(values), chain=tuple(chain)))
