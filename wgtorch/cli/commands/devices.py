"""`wgtorch devices`: the WebGPU adapters of this machine."""

from __future__ import annotations

import dataclasses

from wgtorch.cli.console import print_json, say
from wgtorch.cli.options.running import JsonOption


def devices(as_json: JsonOption = False) -> None:
    """List the WebGPU adapters that --device can choose."""
    from wgtorch.runtime.gpu.device import list_adapters, open_device

    adapters = list_adapters()
    if as_json:
        print_json([dataclasses.asdict(adapter) for adapter in adapters])
        return
    if not adapters:
        open_device()  # Raises the error that says how to install one.
    for adapter in adapters:
        features = [
            "software" if adapter.software else adapter.kind,
            f"{adapter.backend} through {adapter.library}",
            "shader-f16" if adapter.f16 else "no shader-f16",
            "subgroups" if adapter.subgroups else "no subgroups",
            *["matrix units"] * adapter.matrix_units,
            f"bindings up to {adapter.binding_bytes / 2**20:,.0f} MiB",
        ]
        say(adapter.name, "bold")
        say(f"  {', '.join(features)}\n  {adapter.driver}")
