"""Texts to pictures, against diffusers' pipelines and schedulers."""

import copy
import dataclasses
import shutil
import warnings

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import wgtorch
from tests.tasks.painters import (
    BETAS,
    ROOM_FOR_TILES,
    halved,
    latent_consistency,
    oblong,
    sd3,
    stable_diffusion,
    xl_turbo,
)
from tests.tasks.several import exported, folder_of
from wgtorch import Pipeline, WgtorchError
from wgtorch.exporter.check.answers.diffusion import with_our_noise
from wgtorch.exporter.custom_ops.seeded import Drawing
from wgtorch.exporter.pipeline import made_up_sample
from wgtorch.exporter.sources.hugging_face.diffusion import networks
from wgtorch.exporter.sources.hugging_face.diffusion.schedules import schedules_of
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size
from wgtorch.tasks.diffusion import CARRIED, Diffusion
from wgtorch.tasks.tiled_decoding import decoders, in_tiles

SCHEDULERS = {
    "Euler": {"use_karras_sigmas": True, "prediction_type": "v_prediction"},
    "EulerAncestral": {"timestep_spacing": "trailing"},
    "Heun": {},
    "FlowMatchEuler": {"shift": 3.0},
}
SCHEDULERS = {f"{name}Discrete": options for name, options in SCHEDULERS.items()} | {
    "DDIM": {"clip_sample": False},
    "PNDM": {},
    "DPMSolverMultistep": {"solver_order": 3, "algorithm_type": "sde-dpmsolver++"},
    "LCM": {},
}


def gap(ours, theirs):
    assert np.asarray(theirs).std() > 10
    return np.abs(np.asarray(ours, int) - np.asarray(theirs, int)).max()


def library(make):
    variant = {"variant": "fp16", "dtype": torch.float32} if make is halved else {}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder_of(make), **variant)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_table_takes_the_schedulers_steps(name):
    options = SCHEDULERS[name] | ({} if "Flow" in name else BETAS)
    scheduler, steps = getattr(diffusers, f"{name}Scheduler")(**options), 7
    table, evaluations = schedules_of(scheduler, steps)
    rows, seed = torch.tensor(Diffusion(evaluations=evaluations).rows_for(steps)), torch.tensor([1])
    noise = wgtorch.randn(seed, (1, 4, 3, 3))
    ours = networks.Start(table)(seed, rows[:1], torch.zeros_like(noise), torch.tensor([0]))
    scheduler.set_timesteps(steps)
    theirs = noise * getattr(scheduler, "init_noise_sigma", 1)
    for row, timestep in zip(rows, scheduler.timesteps, strict=True):
        sample = getattr(scheduler, "scale_model_input", lambda x, _: x)(theirs, timestep)
        torch.testing.assert_close(ours["sample"], sample, atol=1e-3, rtol=1e-4)
        assert ours["timestep"] == timestep
        with Drawing(lambda shape, row=row: wgtorch.randn(row, shape)):
            theirs = scheduler.step(sample.sin(), timestep, theirs).prev_sample
        given = ours["latents"], ours["history"], sample.sin()
        after = networks.Step(table, torch.ones(5, 3))(row, row[None], *given)
        ours = {port: after[f"next_{port}"] for port in CARRIED}
    torch.testing.assert_close(ours["latents"], theirs, atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_tiles_are_blended_as_diffusers_blends_them():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "block_out_channels": (4, 4)}
    vae = diffusers.AutoencoderKL(
        **blocks, up_block_types=["UpDecoderBlock2D"] * 2, norm_num_groups=2, sample_size=16
    )

    def decode(latents):
        return vae.decode(latents).sample[0].permute(1, 2, 0).numpy()

    ours = in_tiles(decode, latents := torch.randn(1, 4, 13, 17), side=8, scale=2)
    assert abs(ours - decode(latents)).max() > 0.01
    vae.enable_tiling()
    np.testing.assert_allclose(ours, decode(latents), atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fp16 ranges")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_only_a_device_with_no_room_decodes_in_tiles(device, precision):
    theirs, small, model = library(oblong), copy.copy(device), exported(oblong)
    room, limit = ROOM_FOR_TILES, 1
    if precision == "fp16":
        model = wgtorch.to_float16(model, [made_up_sample(model)])
        room, limit = room // (1 + device.target.f16), 4
    small.target = dataclasses.replace(device.target, binding_bytes=room)
    asked = {"num_inference_steps": 1, "guidance_scale": 1, "seed": 1}
    with Pipeline(model, device) as paint, warnings.catch_warnings(action="error"):
        whole = paint("fox", steps=1, guidance=1, seed=1)
    assert gap(whole, with_our_noise(theirs, "fox", **asked)) <= limit
    with Pipeline(model, small) as paint, pytest.warns(UserWarning, match="tiles of 64 pixels"):
        tiled = paint("fox", steps=1, guidance=1, seed=1)
    theirs.vae.tile_sample_min_size, theirs.vae.tile_latent_min_size = 64, 8
    theirs.vae.enable_tiling()
    assert gap(tiled, with_our_noise(theirs, "fox", **asked)) <= limit < gap(tiled, whole)


def test_no_form_of_the_decoder_leaves_a_tile_too_small_for_it():
    builder = wgtorch.Builder()
    latents = builder.input("latents", [1, 4, Size.of(Symbol("latent_height", 2, 25, 25)), 1])
    _, *tiled = decoders(builder.build([builder.call("aten.relu.default", latents)]))
    assert not tiled  # Tiles of 16, 8 and 4 would each leave one row.


def test_a_first_timestep_that_repeats_is_taken():
    options = {"use_karras_sigmas": True, "beta_schedule": "squaredcos_cap_v2"}
    evaluations = schedules_of(diffusers.DPMSolverMultistepScheduler(**options), 5).evaluations
    assert evaluations == (1, 2, 3, 4, 5)


@pytest.mark.slow
def test_a_folder_that_cannot_be_followed_is_refused_by_name(tmp_path):
    theirs = library(stable_diffusion)
    theirs.load_textual_inversion({"<fox>": torch.ones(2, 32)})
    theirs.save_pretrained(tmp_path)
    with pytest.raises(WgtorchError, match="inversion '<fox>' has several vectors"):
        wgtorch.export(f"hf:{tmp_path}")
    shutil.rmtree(tmp_path / "vae")
    with pytest.raises(WgtorchError, match=r"lists a vae, and .* has no weights"):
        wgtorch.export(f"hf:{tmp_path}")
    for variant in ("non_ema", "fp16"):
        theirs.vae.save_pretrained(tmp_path / "vae", variant=variant)
    with pytest.raises(WgtorchError, match="variants fp16 and non_ema"):
        wgtorch.export(f"hf:{tmp_path}")


def test_a_scheduler_that_clips_is_refused_by_name():
    with pytest.raises(WgtorchError, match="DDIMScheduler is not a weighted sum"):
        schedules_of(diffusers.DDIMScheduler(clip_sample=True))


@pytest.mark.slow
@pytest.mark.parametrize("make", [stable_diffusion, xl_turbo, latent_consistency, sd3, halved])
def test_pictures_are_diffusers(make, device):
    theirs, noise = library(make), torch.randn(1, 4, 8, 8, generator=torch.manual_seed(0))
    negative = {} if make is latent_consistency else {"negative_prompt": "snow"}
    with Pipeline(exported(make), device) as paint:
        for steps, guidance, more in [(6, 7.5, {}), (1, 0.0, {}), (3, 2.0, {"latents": noise})]:
            more |= negative if steps == 3 else {}
            ours = paint("a red fox!", steps=steps, guidance=guidance, seed=5, **more)
            asked = {"num_inference_steps": steps, "guidance_scale": guidance, **more}
            assert gap(ours, with_our_noise(theirs, "a red fox!", seed=5, **asked)) <= 1


@pytest.mark.slow
def test_a_call_shows_its_steps_and_can_be_stopped(device):
    def stop(done, total):
        raise KeyboardInterrupt

    seen = []
    with Pipeline(exported(stable_diffusion), device) as paint:
        first = paint(
            "fox", steps=2, seed=1, preview=seen.append, progress=lambda *n: seen.append(n)
        )
        assert [seen[0].size, *seen[1::2]] == [(8, 8), (1, 3), (2, 3), (3, 3)]
        with pytest.raises(KeyboardInterrupt):
            paint("owl", progress=stop)
        assert paint("fox", steps=2, seed=1) == first != paint("fox", steps=2)
        with pytest.warns(UserWarning, match="cut to the model's 32 tokens"):
            paint("fox " * 99, steps=1)
        for options, cause in [
            ({"steps": 101}, "from 1 to 100"),
            ({"progress": True}, "progress must be a function"),
            ({"latents": torch.zeros(1, 4, 8, 8).bfloat16()}, "latents is not an array"),
            ({"seed": -1}, "seed must be"),
            ({"guidance": float("nan")}, "guidance must be"),
            ({"latents": np.zeros((1, 4, 9, 9))}, r"shape \[1, 4, 8, 8\]"),
        ]:
            with pytest.raises(WgtorchError, match=cause):
                paint("fox", **options)


@pytest.mark.slow
def test_the_safety_checker_withholds_what_its_own_would(device):
    theirs = library(stable_diffusion)
    checker, picture = theirs.safety_checker, torch.rand(8, 8, 3, generator=torch.manual_seed(0))
    ours = networks.SafetyChecker(checker, theirs.feature_extractor, (8, 8))
    with torch.no_grad():
        cosine = 1 + ours(picture)["excess"].item()
        for margin, special, withheld in [(-0.005, 1, True), (0.005, 1, False), (0.005, -1, True)]:
            checker.concept_embeds_weights[3] = cosine + margin
            checker.special_care_embeds_weights[1] = special
            (flagged,) = checker(ours.prepared(picture), [np.ones(1)])[1]
            assert (ours(picture)["excess"].item() > 0) == flagged == withheld
    model = exported(stable_diffusion)
    checker.concept_embeds_weights.data.fill_(-1)
    strict = wgtorch.export(ours, kwargs={"picture": picture})
    model = dataclasses.replace(model, programs={**model.programs, "safety_checker": strict})
    with Pipeline(model, device) as paint, pytest.warns(UserWarning, match="safety checker"):
        assert paint("fox", steps=1).getbbox() is None


@pytest.mark.slow
def test_the_commands(command):
    exported(xl_turbo).save("sd")
    flags = ["--text", "a fox", "--steps", "3", "--guidance", "2", "--seed", "1"]
    asked = {"num_inference_steps": 3, "guidance_scale": 2.0, "negative_prompt": "snow"}
    expected = with_our_noise(library(xl_turbo), "a fox", seed=1, **asked)
    for name, limit in [("sd", 1), ("half", 4)]:
        if name == "half":
            assert command("convert", "sd", "--fp16", "-o", name).status == 0
        ran = command("run", name, *flags, "--negative-prompt", "snow", "-o", "fox.png")
        assert ran.status == 0, ran.err
        assert gap(Image.open("fox.png"), expected) <= limit
    assert "-o out.png" in command("run", "sd", *flags).err
    made = command("convert", "sd", "--fp16", "--quantize", "int4", "-o", "small")
    assert made.status == 0, made.err
    checked = command("verify", "small", "--text", "a fox", "--model", f"hf:{folder_of(xl_turbo)}")
    assert checked.status == 0, checked.out + checked.err
    assert "in program 'vae_decoder'" in checked.out
    assert "is diffusers's" in checked.out
