import sys
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from wgtorch.program.structure import Record, rebuild


class Pair(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True)
class Scaled:
    value: int
    note: str = "default"

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 10)


@dataclass
class ModelOutput(OrderedDict):
    loss: object = None
    logits: object = None


def record(kind, **fields):
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
    return {"kind": "record", "type": name, "items": [list(item) for item in fields.items()]}


def test_containers_and_constants():
    inner = {"kind": "list", "items": [1, {"kind": "constant", "value": None}]}
    structure = {"kind": "tuple", "items": [{"kind": "dict", "items": [["a", 0], [7, inner]]}, 0]}
    assert rebuild(structure, "xy") == ({"a": "x", 7: ["y", None]}, "x")


def test_with_no_structure():
    assert rebuild(None, ["x"]) == "x"
    assert rebuild(None, ["x", "y"]) == ("x", "y")


def test_a_named_tuple():
    result = rebuild(record(Pair, first=1, second=0), "xy")
    assert type(result) is Pair
    assert result == ("y", "x")


def test_a_result_type_of_torch():
    torch = pytest.importorskip("torch")
    result = rebuild(record(torch.return_types.topk, values=0, indices=1), "xy")
    assert (type(result), result.indices) == (torch.return_types.topk, "y")


def test_a_dataclass_is_not_initialised_a_second_time():
    assert rebuild(record(Scaled, value=0), [Scaled(3).value]) == Scaled(3)


def test_a_model_output_has_attributes_and_keys():
    absent = {"kind": "constant", "value": None}
    result = rebuild(record(ModelOutput, loss=absent, logits=0), "x")
    assert (type(result), result.logits, list(result.items())) == (
        ModelOutput,
        "x",
        [("logits", "x")],
    )


@pytest.mark.parametrize(
    "name", ["never_imported.Result", "builtins.print", "pathlib.Path", "", "."]
)
def test_a_file_cannot_import_or_call_what_it_names(name, tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("class Result: ...")
    monkeypatch.syspath_prepend(tmp_path)
    result = rebuild(record(name, boxes=0), "x")
    assert (type(result), result.boxes, result["boxes"]) == (Record, "x", "x")
    assert "never_imported" not in sys.modules
