"""For users' own test suites."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from wgtorch.exporter import export
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.verification.checks.verify import verify
from wgtorch.verification.report import Report
from wgtorch.verification.tolerance import Tolerance


def assert_verifies(
    module: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: DeviceChoice = None,
    tolerance: Tolerance | None = None,
    **options: Any,
) -> Report:
    """Export a module and verify it, or raise an AssertionError that names the guilty call.

    `options` are those of `export`, such as `precision="fp16"`. With `dynamic_shapes`, made-up
    inputs of the largest, odd and smallest sizes follow the examples. With state, steps on the
    examples are followed by steps on made-up inputs, which differ from one to the next.
    """
    __tracebackhide__ = True
    program = export(module, args, kwargs=kwargs, **options)
    check = partial(verify, program, module=module, device=device, tolerance=tolerance)
    reports = [
        check(args, kwargs=kwargs),
        *([check()] if program.sizes or getattr(program, "state", None) else []),
    ]
    for report in reports:
        if not report.ok:
            raise AssertionError(str(report))
    return reports[0]
