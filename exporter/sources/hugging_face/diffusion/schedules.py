"""A scheduler as a table of numbers, read off its own code.

Euler, DDIM, PNDM, DPM-Solver++, LCM and flow matching all make the next latents as a weighted sum
of recent latents, recent predictions and fresh noise. Stepping one on unit vectors gives those
weights, so no scheduler is written here.
"""

from __future__ import annotations

import copy
import inspect
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.custom_ops.seeded import Drawing

MOST_STEPS = 100
TIMESTEP, SCALE, FIRST_SIGMA, CLEAN, NOISE, WEIGHTS = 0, 1, 2, 3, 5, 6
"""A table's columns. `SCALE` turns latents into the denoiser's sample. `CLEAN` has the weights of
that sample and its prediction in a guess at the result. `WEIGHTS` has those of the latents and the
prediction, and then of each earlier pair of them."""
_MEMORY = 13
"""Pairs that a step may read. PNDM's first after its warm-up reads the most."""


class Schedules(NamedTuple):
    """`table` has a row for each evaluation of the denoiser: those for 1 step, then 2, and so on.

    `evaluations` counts those rows. It is 0 for a number of steps that the scheduler cannot take.
    """

    table: torch.Tensor
    evaluations: tuple[int, ...]


def schedules_of(scheduler: Any, most: int = MOST_STEPS, **settings: float) -> Schedules:
    """`settings` are what its pipeline gives `set_timesteps`."""
    tables, cause = [], "its weights are not finite"
    for steps in range(1, most + 1):
        try:
            with warnings.catch_warnings(action="ignore"):
                rows = _rows(copy.deepcopy(scheduler), steps, **settings)
        except _NotLinearError:
            raise WgtorchError(
                f"a step of its {type(scheduler).__name__} is not a weighted sum of recent "
                "tensors, as when it clips or thresholds them. Save the pipeline with another "
                "scheduler, such as DPMSolverMultistepScheduler"
            ) from None
        except (ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
            rows, cause = np.empty((0, WEIGHTS + 2 * _MEMORY)), str(error)
        tables.append(rows if np.isfinite(rows).all() else rows[:0])
    table = np.concatenate(tables)
    require(len(table), f"its {type(scheduler).__name__} cannot take a step: {cause}")
    read = table[:, WEIGHTS:].reshape(-1, _MEMORY, 2).any((0, 2))
    pairs = max(np.flatnonzero(read)[-1] + 1, 2)
    # A step also prepares the next one's sample, so the last needs a row after it.
    table = np.concatenate([table, table[-1:]])[:, : WEIGHTS + 2 * pairs]
    return Schedules(torch.tensor(table, dtype=torch.float32), tuple(map(len, tables)))


class _NotLinearError(Exception):
    pass


def _rows(scheduler: Any, steps: int, **settings: float) -> NDArray[np.float64]:
    scheduler.set_timesteps(steps, **settings)
    if hasattr(scheduler, "set_begin_index"):  # Or a first timestep that repeats is skipped.
        scheduler.set_begin_index(0)
    count, width = len(scheduler.timesteps), 2 * _MEMORY
    options = {"eta": 0.0} if "eta" in inspect.signature(scheduler.step).parameters else {}
    scaled = getattr(scheduler, "scale_model_input", lambda sample, _: sample)
    # After its unit vector, each tensor has an arbitrary value, which puts the weights to the test.
    values = np.random.default_rng(0).normal(0, 8, (count, 3))
    probes = np.zeros((count, 3, 1, 1, 1, width + 2), np.float32)
    for index in range(count):
        place = -2 * index % width
        probes[index, range(3), 0, 0, 0, [place, place + 1, width]] = 1
    probes[:, :, 0, 0, 0, -1] = values
    rows, recent = np.zeros((count, WEIGHTS + width)), np.zeros(width)
    rows[:, FIRST_SIGMA] = float(getattr(scheduler, "init_noise_sigma", 1))
    for index, (row, timestep) in enumerate(zip(rows, scheduler.timesteps, strict=True)):
        latents, prediction, noise = torch.from_numpy(probes[index])
        row[TIMESTEP], row[SCALE] = float(timestep), scaled(torch.ones(1), timestep).item()
        row[CLEAN:NOISE] = _clean(scheduler, row[TIMESTEP])
        with Drawing(lambda _, noise=noise: noise):  # type: ignore[misc]
            (result, *_) = scheduler.step(
                prediction, timestep, latents, return_dict=False, **options
            )
        found = result.numpy().ravel()
        row[NOISE], row[WEIGHTS:] = found[width], np.roll(found[:width], 2 * index)
        recent = np.concatenate([values[index, :2], recent[:-2]])
        terms = row[NOISE:] * np.concatenate([values[index, 2:], recent])
        if abs(terms.sum() - found[-1]) > 1e-4 * (8 + abs(terms).sum()):
            raise _NotLinearError
    return rows


def _clean(scheduler: Any, timestep: float) -> tuple[float, float]:
    """Only previews use these, so a scheduler of an unknown kind shows its sample."""
    config = scheduler.config
    kind = config.get("prediction_type", "flow_prediction")
    if kind == "flow_prediction":
        return 1, -timestep / config.num_train_timesteps
    if not hasattr(scheduler, "alphas_cumprod"):
        return 1, 0
    signal = max(scheduler.alphas_cumprod[min(int(timestep), config.num_train_timesteps - 1)], 1e-6)
    kept, added = float(signal) ** 0.5, (1 - float(signal)) ** 0.5
    return {"epsilon": (1 / kept, -added / kept), "v_prediction": (kept, -added)}.get(kind, (0, 1))
