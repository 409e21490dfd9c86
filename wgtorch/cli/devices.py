"""`wgtorch devices`: the WebGPU adapters of this machine."""

from __future__ import annotations

import dataclasses

from wgtorch.cli.common import JsonOption, console, plain, print_json


def devices(as_json: JsonOption = False) -> None:
    """List the WebGPU adapters that --device can choose."""
    from wgtorch.runtime.device import list_adapters, open_device

    adapters = [dataclasses.asdict(adapter) for adapter in list_adapters()]
    if as_json:
        print_json(adapters)
        return
    if not adapters:
        open_device()  # Raises the error that says how to install one.
    for adapter in adapters:
        console.print(plain(adapter))
