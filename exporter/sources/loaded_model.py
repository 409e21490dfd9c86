"""What every source of models gives: a module, its example inputs, and what it is for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch.export import ExportedProgram

from wgtorch.errors import call_foreign, require
from wgtorch.exporter.fx.pytrees import flatten_result, name_inputs, substitute, user_inputs
from wgtorch.exporter.shapes.declaring import Declared, declared_by
from wgtorch.exporter.sources.capture import is_graph
from wgtorch.exporter.trace.flat_call import function_of
from wgtorch.tasks.task import KEY as TASK
from wgtorch.tasks.text_task import POOLING_MASK


@dataclass(frozen=True)
class Checkpoint:
    """A model that a library names. That library's answer is the right one."""

    library: Literal["timm", "transformers", "sentence-transformers", "diffusers"]
    name: str
    reads: str
    """`text`, `audio` or `image`."""
    metadata: Mapping[str, Any]
    """As the library's files gave it, before the user's changes."""
    original: Any = None
    """The library's own object, where that is more than the module."""
    module: Any = None
    """The library's own module, where the one that is traced may stand in for it."""


@dataclass(frozen=True)
class LoadedModel:
    """What a MODEL string names. `module` is anything that `export` takes.

    `args` and `kwargs` are example inputs, where the model says what it takes. `metadata` is for
    `Program.metadata`. `real_examples` are inputs that its author chose, not noise of that shape.
    """

    module: Any
    args: tuple[Any, ...] | None = None
    kwargs: Mapping[str, Any] | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    real_examples: Any = None
    default_axes: Callable[[Any, Mapping[str, torch.Tensor]], Declared] | None = None
    """Given the module and its examples, the axes that vary unless the user says otherwise."""
    checkpoint: Checkpoint | None = None
    unpooled: Any = None
    """The network inside an embedder, which gives a vector for each token."""
    refusal: str | None = None
    """Why it has no examples, where no inputs that could be made up would give its answer."""
    networks: Mapping[str, LoadedModel] = field(default_factory=dict)
    """Where its answer takes several: those that become the programs of a Model, by name."""
    connections: Mapping[str, str] = field(default_factory=dict)
    described_again: Callable[[], LoadedModel] | None = None
    """For after other weights are loaded, where the metadata holds some of them."""

    def alone(self) -> LoadedModel:
        """For inputs or a method of the user's own, which make one program with no task."""
        return LoadedModel(self.module, refusal=self.refusal) if self.networks else self

    @property
    def is_exported(self) -> bool:
        """Whether it is a graph already, which knows its inputs' shapes."""
        return is_graph(self.module)

    def parameters(self, method: str | None = None) -> list[str]:
        """The names by which the module takes its inputs."""
        if not isinstance(self.module, torch.nn.Module):
            return []
        function = function_of(self.module, method)
        return list(inspect.signature(getattr(function, "forward", function)).parameters)

    def examples(self, method: str | None = None) -> dict[str, torch.Tensor]:
        """Its example tensors, by the names that the program's inputs will have."""
        args, kwargs = self._call
        if isinstance(self.module, ExportedProgram):
            tensors = name_inputs(lambda *_, **__: None, args, kwargs).values()
            return dict(zip(user_inputs(self.module), tensors, strict=False))
        if self.is_exported or not (args or kwargs):
            return {}
        function = function_of(self.module, method)
        return name_inputs(getattr(function, "forward", function), args, kwargs)

    def axes(self, method: str | None = None) -> Declared:
        """Those that vary unless the user says otherwise."""
        if isinstance(self.module, ExportedProgram):
            return declared_by(self.module)
        if self.default_axes is None or method not in (None, "forward"):
            return Declared()
        return self.default_axes(self.module, self.examples())

    def facts(self, method: str | None = None) -> dict[str, Any]:
        """Its metadata. Only `forward` carries out the task."""
        whole = method in (None, "forward")
        return {key: value for key, value in self.metadata.items() if whole or key != TASK}

    def for_task(self, metadata: Mapping[str, Any]) -> LoadedModel:
        """An embedder pools inside its program, unless this metadata has another task, or none."""
        task, own = metadata.get(TASK), self.checkpoint and self.checkpoint.metadata.get(TASK)
        if self.unpooled is None:
            return self
        if isinstance(task, Mapping) and task.get("pooling") == "none":
            require(
                task.get("normalise") or not (own and own.get("normalise")),
                "this model normalises in its program: for normalise=false, give pooling= as well",
            )
            return self
        kwargs = {name: each for name, each in (self.kwargs or {}).items() if name != POOLING_MASK}
        return replace(self, module=self.unpooled, unpooled=None, kwargs=kwargs)

    def given(self, arrays: Sequence[tuple[str, Any]]) -> LoadedModel:
        """With other examples. Those whose names are empty go by position."""
        # Files often hold float64 where the model has float32.
        arrays = [(n, a.astype("float32") if a.dtype == "float64" else a) for n, a in arrays]
        args, kwargs = tuple(a for n, a in arrays if not n), {n: a for n, a in arrays if n}
        model = replace(self, args=args, kwargs=kwargs, real_examples=None)
        names = list(self.examples()) if self.is_exported else []
        if len(args) <= len(names) and {*names[len(args) :]} == {*kwargs}:
            # A graph takes each input only in the way that it was given at export.
            ordered = (*args, *(kwargs[name] for name in names[len(args) :]))
            args, kwargs = substitute(self._call, iter(ordered))
            return replace(model, args=args, kwargs=kwargs)
        return model

    def holding(self, tensors: Iterable[torch.Tensor]) -> LoadedModel:
        """With these in the places of its examples, from which they were made."""
        tensors = tuple(tensors)
        args, kwargs = substitute(self._call, iter(tensors))
        real = None if self.real_examples is None else tensors
        return replace(self, args=args, kwargs=kwargs, real_examples=real)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """The module's flat outputs in torch, for inputs by their parameters' names."""
        fixed = {k: v for k, v in (self.kwargs or {}).items() if not hasattr(v, "shape")}
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        with torch.no_grad():
            outputs, _ = flatten_result(call_foreign(self.module, **fixed, **tensors))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    @property
    def _call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        saved = self.module.example_inputs if isinstance(self.module, ExportedProgram) else None
        own = tuple(self.args or ()), dict(self.kwargs or {})
        return saved if saved and not any(own) else own


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
