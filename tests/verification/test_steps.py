"""Verifying, timing and describing programs with state, generators among them."""

import copy
import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import wgtorch
from tests.generation.models import byte_tokenizer, decoder, encoder_decoder, hybrid
from tests.marks import slow
from tests.runtime import test_state as stateful
from tests.verification.models import with_argument
from wgtorch import WgtorchError
from wgtorch.cli import main
from wgtorch.reference.samples import synthetic_inputs
from wgtorch.runtime.compiler import templates
from wgtorch.runtime.gpu import profiling, tuning
from wgtorch.runtime.gpu.loaded import LoadedPlan

X = torch.linspace(-1, 1, 4)[None]


@functools.cache
def exported(step, **options):
    module = stateful.build(step)
    return module, wgtorch.export(module, X, **options)


@functools.cache
def generator(make):
    model = make()
    return model, wgtorch.export_generator(model, context=24, chunk=8, tokenizer=byte_tokenizer())


def position_of(program, name):
    return next(p for p, c in enumerate(program.chain) if name in (c.source.module, c.name))


@pytest.mark.parametrize(
    "step",
    [step if step is stateful.ring else slow(step) for step in stateful.CASES],
    ids=lambda step: step.__name__,
)
@pytest.mark.parametrize("precision", ["fp32", slow("fp16")])
def test_right_programs_pass_and_the_module_is_left_alone(step, precision, device, tmp_path):
    module, program = exported(step, precision=precision)
    before = copy.deepcopy(module.state_dict())
    report = wgtorch.verify(program, module=module, steps=list(torch.randn(4, 1, 4)), device=device)
    assert report.verdict.endswith("and the module over 4 steps in a row."), report
    assert [each.name for each in report.state] == [f"next {s.name}" for s in program.state]
    assert not report.notes
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    path = wgtorch.record_references(program, module=module).save(tmp_path / "saved")
    report = wgtorch.verify(program, references=path, device=device)
    assert (report.ok, report.step) == (True, 3), report


def test_a_fault_that_needs_a_history_is_blamed_on_its_call_and_step(device, tmp_path):
    module, program = exported(stateful.ring)
    position = position_of(program, "aten.remainder.Scalar")
    wrong = with_argument(program, position, 1, 2)
    assert wgtorch.verify(wrong, X, module=module, steps=2, device=device)
    report = wgtorch.verify(wrong, X, module=module, steps=5, device=device)
    assert report.verdict.startswith(f"FAILED: at step 3, call {position} ("), report
    assert [each.ok for each in report.others] == [True, True]
    assert report.to_json()["step"] == 3
    assert "At step 2, no call fails" in report.to_html()
    path = wgtorch.record_references(program, X).save(tmp_path / "saved")
    report = wgtorch.verify(wrong, references=path, device=device)
    assert (report.step, report.first_failure.index) == (3, position)


def test_a_fault_that_needs_a_history_is_found_in_a_model_too(device):
    module, program = exported(stateful.ring)
    position = position_of(program, "aten.remainder.Scalar")
    right, wrong = (
        wgtorch.Model({"ring": each}) for each in (program, with_argument(program, position, 1, 2))
    )
    references = wgtorch.record_references(right, X)
    for given in ({"inputs": X, "module": {"ring": module}}, {"references": references}):
        report = wgtorch.verify(wrong, device=device, **given)
        assert report.verdict.startswith(f"FAILED: in program 'ring', at step 3, call {position} (")


def test_a_state_that_the_device_does_not_keep_or_start_with_fails(device, monkeypatch):
    _, program = exported(stateful.recurrent)
    state = wgtorch.Runner.state
    with monkeypatch.context() as patch:
        patch.setattr(wgtorch.Runner, "state", lambda self: (self.reset(), state(self))[1])
        report = wgtorch.verify(program, X, device=device)
    assert program.writes(program.chain[report.first_failure.index]) == (program.state[0].write,)
    assert "state 'h' does not get it" in report.verdict

    def ones(loaded):
        loaded.write(loaded.plan.state[0].buffer, np.ones(4, np.float32))

    monkeypatch.setattr(LoadedPlan, "reset_state", ones)
    report = wgtorch.verify(program, X, device=device)
    assert (report.step, report.first_failure.result) == (1, "fails plan")


def test_a_module_that_has_run_since_export_gets_a_note(device):
    module, program = exported(stateful.recurrent)
    (module := copy.deepcopy(module))(X)
    report = wgtorch.verify(program, X, module=module, steps=1, device=device)
    assert report.ok
    assert "'h' is not the program's initial state" in str(report)


@pytest.mark.slow
def test_an_exported_graph_with_state_serves_as_the_module(device):
    graph = torch.export.export(stateful.build(stateful.streaming), (X,))
    report = wgtorch.verify(wgtorch.export(graph), module=graph, device=device)
    assert (report.ok, report.step) == (True, 3), report


@pytest.mark.slow
def test_what_does_not_fit_is_refused(device):
    _, program = exported(stateful.recurrent)
    model, text = generator(decoder)
    for subject, options, cause in [
        (program, {"steps": 0}, "1 or more"),
        (program, {"steps": [X], "inputs": X}, "either inputs"),
        (program, {"module": stateful.build(stateful.shift)}, "no buffer 'h'"),
        (wgtorch.export(torch.sin, X), {"steps": 2}, "keeps no state"),
        (text, {"module": model.model}, "Qwen2Model has no generate"),
        (text, {"module": encoder_decoder()}, "both have an encoder"),
        (text, {"inputs": range(25)}, "25 tokens, and the context is 24"),
    ]:
        with pytest.raises(WgtorchError, match=cause):
            wgtorch.verify(subject, device=device, **options)


@pytest.mark.slow
def test_a_generator_reads_a_prompt_and_a_stale_weight_is_blamed(device):
    model, program = generator(decoder)
    position = position_of(program, "model.model.layers.1.mlp.down_proj")
    wrong = with_argument(program, position, 1, lambda weight: weight * 1.02)
    report = wgtorch.verify(wrong, "Hello", module=model, device=device)
    assert [row.index for row in report.failures] == [position]
    assert (report.step, report.sizes) == (1, {"length": 2, "rows": 1})
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "form"),
    [(decoder, "fp32"), (decoder, "fp16"), (decoder, "int4 fp16"), (encoder_decoder, "fp32")],
)
def test_generators_pass(make, form, device, tmp_path):
    model, program = generator(make)
    if "int4" in form:
        program = wgtorch.quantize(program, "int4")
    if "fp16" in form:
        program = wgtorch.to_float16(program, [synthetic_inputs(program)])
    report = wgtorch.verify(program, module=model, device=device)
    assert report, report
    assert [each.sizes["length"] for each in (*report.others, report)] == [8, 5, 1]
    assert not any("counterpart" in note or "only its outputs" in note for note in report.notes)
    path = wgtorch.record_references(program, "abc", module=model).save(tmp_path / "saved")
    report = wgtorch.verify(program, references=path, device=device)
    assert (report.ok, report.step) == (True, 3), report


SERVICE_FAULTS = {
    "every row has the first's state": (hybrid, "source = load_rows(row,", "source = load_rows(0,"),
    "a state is left where it was found": (
        hybrid,
        "destination = load_rows(row, 1)",
        "destination = max(load_rows(row, 0), 0)",
    ),
    "every sequence has the first slot": (decoder, "place.x * capacity", "0"),
    "a ring does not wrap": (decoder, "along >= capacity", "false"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", SERVICE_FAULTS)
def test_a_kernel_that_is_right_only_at_the_start_of_a_lone_text_fails(fault, device, monkeypatch):
    make, right, wrong = SERVICE_FAULTS[fault]
    program, render = generator(make)[1], templates.render

    def spoiled(kernel):
        text, definitions = render(kernel)
        return text.replace(right, wrong), definitions

    monkeypatch.setattr(templates, "render", spoiled)
    report = wgtorch.verify(program, device=device, repeats=1)
    assert report.step > 1, report
    assert report.first_failure.result == "fails alone"
    assert report.first_failure.op.startswith("wgtorch.")


@pytest.mark.slow
def test_inspect_and_repr_show_a_generator(tmp_path, capsys):
    _, program = generator(decoder)
    assert "state of 4 tensors, generates in a context of 24" in repr(program)
    main(["inspect", str(program.save(tmp_path))])
    text = " ".join(capsys.readouterr().out.split())
    assert "cache.0.keys, cache.0.values: float32 [24, 2, 8]" in text
    assert "a context of 24 tokens, read up to 8 at a time" in text


@pytest.mark.slow
def test_the_commands_take_a_generator(tmp_path, capsys):
    model, program = generator(decoder)
    model.save_pretrained(tmp_path / "model")
    path = str(program.save(tmp_path))
    main(["verify", path, "--model", f"hf:{tmp_path / 'model'}", "--prompt", "Hello"])
    assert "the module over 3 steps in a row" in capsys.readouterr().out
    main(["bench", path, "--runs", "2", "--json"])
    assert json.loads(capsys.readouterr().out)["sizes"] == {"length": 1, "rows": 1}


def fills_up(m, x):
    m.slots[m.count] = x
    m.count += 1
    return m.slots.sum(0)


def test_timing_neither_fills_a_state_nor_disturbs_it(device, monkeypatch):
    monkeypatch.setattr(profiling, "WARM_UP_SECONDS", 0.01)
    program = wgtorch.export(stateful.build(fills_up, **stateful.CASES[stateful.ring]()), X)
    assert profiling.benchmark(program, None, device, 8).memory_bytes["state"] == 48 + 16
    with wgtorch.Runner(program, device) as runner:
        runner(X)
        before = runner.state()
        assert profiling.profile(runner, 2)
        np.testing.assert_equal(runner.state(), before)


@pytest.mark.slow
def test_tuning_counts_the_dispatches_of_every_tier(device, monkeypatch):
    def last_is_fastest(device, steps):
        return [0.5**place for place in range(len(steps))]

    monkeypatch.setattr(tuning, "measure", last_is_fastest)
    monkeypatch.setattr(device, "target", replace(device.target, software=False))
    told = []
    results = tuning.tune(generator(decoder)[1], device, progress=lambda *n: told.append(n))
    assert told[-1] == (len(told), len(told))
    assert results
    assert not any(result.rejected for result in results)
