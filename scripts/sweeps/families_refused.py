"""The families that export refuses, and why. Every other that can be built must match."""

from __future__ import annotations

from scripts.sweeps.opinfo_refused import Reason

_COUNTS = Reason("Its router turns counts of tokens into Python numbers.", "data-dependent")
_FAMILIES: dict[str, dict[Reason, str]] = {
    "timm": {},
    "torchvision": {
        Reason("It keeps a number of boxes that depends on the image.", r"wgtorch\.nms"): """
            fasterrcnn_mobilenet_v3_large_320_fpn fcos_resnet50_fpn retinanet_resnet50_fpn
            ssdlite320_mobilenet_v3_large
        """,
    },
    "transformers": {
        Reason("It branches on a mask's values.", "data-dependent"): "fsmt led longformer",
        _COUNTS: "jetmoe",
        Reason(
            "Its router casts a layer inside forward.", "could not trace"
        ): "switch_transformers",
    },
    "generators": {
        Reason("It keeps compressed keys.", "a step at a time"): "deepseek_v4",
        Reason("It returns no key-value cache.", "no key-value cache"): """
            openai-gpt reformer xlm xlnet
        """,
        Reason("It cannot read a prompt in pieces.", "in pieces|a step at a time"): """
            cpmant prophetnet
        """,
        Reason("Its mask does not apply its sliding window.", "window"): "moshi",
    },
}
REFUSED = {
    library: {name: reason for reason, names in reasons.items() for name in names.split()}
    for library, reasons in _FAMILIES.items()
}
NOT_BUILT = {"timm": 0, "torchvision": 0, "transformers": 84, "generators": 17}
"""How many families the sweep cannot make a small model of, with the pinned libraries."""
