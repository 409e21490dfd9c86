"""Labels that are chosen at each call, and the sentences that a model reads in their place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.program.messages import brief


def sentences(labels: Any, template: Any) -> list[str]:
    listed = isinstance(labels, Sequence) and not isinstance(labels, str) and len(labels)
    texts = listed and all(isinstance(label, str) and label.strip() for label in labels)
    require(texts, f"labels must be a list of one or more texts, not {brief(labels)}")
    has_place = isinstance(template, str) and template.count("{}") == 1
    require(has_place, f"the template needs one {{}} for the label, but is {brief(template)}")
    return [template.replace("{}", label) for label in labels]
