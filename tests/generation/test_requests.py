"""What a request may ask of a tiny model: from Python, the command line and the server."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import numpy as np
import openai
import pytest
import requests
import torch
import transformers

import wgtorch
from tests.generation.models import byte_tokenizer, decoder, greedy
from tests.generation.replies import SCHEMA
from wgtorch import WgtorchError
from wgtorch.cli import main
from wgtorch.program.generation import Generation
from wgtorch.server.guards import Access
from wgtorch.server.listening import Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai's, of /v1/completions.
PROMPT, HELLO = list(range(40, 61)), [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
SITE = "http://localhost:5173"


@pytest.fixture(scope="module")
def model():
    model = decoder(layers=1)
    model.generation_config.stop_strings = ["never"]
    return model


@pytest.fixture(scope="module")
def program(model):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template += "{{ tools[0].function.name if tools }}"
    return wgtorch.export_generator(model, context=512, chunk=16, tokenizer=tokenizer, check=False)


@pytest.fixture(scope="module")
def generator(program, device):
    with wgtorch.Generator(program, device, batch=2) as opened:
        opened._decoder.stepper.in_flight = 3  # As on a real GPU.
        yield opened


def logits_after(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, -1]


def test_biases_penalties_and_log_probabilities(model, generator):
    biases, made = {70: 9.0, 71: 8.5, 1: -np.inf}, []
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.8}
    reply = generator.generate(
        PROMPT, max_new_tokens=14, logit_bias=biases, logprobs=3, **penalties
    )
    plain = generator.generate(PROMPT, max_new_tokens=14, stop=[])
    for scored in reply.logprobs:
        logits = logits_after(model, PROMPT + made)
        logprobs, counts = (
            logits.log_softmax(0),
            torch.bincount(torch.tensor([0, *made]), None, 258),
        )
        counts[0] -= 1
        logits[list(biases)] += torch.tensor(list(biases.values()))
        made.append(int((logits - 0.5 * (counts > 0) - 0.8 * counts).argmax()))
        assert [each.token for each in scored.top] == logprobs.topk(3).indices.tolist()
        for each in (scored, *scored.top):
            assert each.logprob == pytest.approx(float(logprobs[each.token]), abs=1e-4)
    assert reply.tokens == made
    assert 1 < made.count(70) < 14
    model.generation_config.stop_strings = None
    assert (plain.tokens, plain.logprobs) == (greedy(model, PROMPT, max_new_tokens=14), None)


def test_a_grammar_holds_beside_a_free_reply_and_leaves_it_alone(generator):
    free = generator.generate(PROMPT, max_new_tokens=30).tokens
    replies = [generator.generate(PROMPT, max_new_tokens=30)]
    replies += [generator.chat(HELLO, schema=SCHEMA, temperature=1, seed=n) for n in range(3)]
    assert replies[0].tokens == free
    for seed, reply in enumerate(replies[1:]):
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.outcome.stop == "end"
        assert reply.text == generator.chat(HELLO, schema=SCHEMA, temperature=1, seed=seed).text
    assert re.fullmatch(r"\d{3}-[a-c]", generator.complete("Code: ", regex=r"\d{3}-[a-c]").text)


def test_stop_strings_end_ids_and_text(generator):
    assert generator.complete("a", regex="It never ends").text == "It never ends"
    for start in (generator.generate, generator.complete):
        reply = start("a", regex="It never ends", stop="ver").finish()
        assert (reply.text, len(reply.tokens), generator.outcome.stop) == ("It ne", 8, "stop")
    assert generator._facts.tokenizer.stop_strings == ("never",)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stop": [""]}, "stop"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {258: 1}}, "no token"),
        ({"logit_bias": {2: float("nan")}}, "nan"),
        ({"presence_penalty": "1"}, "presence_penalty"),
        ({"schema": {}, "regex": "a"}, "not both"),
        ({"regex": "a", "num_beams": 2}, "num_beams=1"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [TOOL], "tool_choice": "g"}, "one of f"),
        ({"source_language": "en"}, "left out"),
        ({"stops": "a"}, "no setting 'stops'.*, stop"),
    ],
)
def test_a_bad_request_names_its_cause(generator, options, cause):
    with pytest.raises(WgtorchError, match=cause):
        generator.chat(HELLO, **options)


def test_the_command_line(program, tmp_path, capsys):
    folder, tools = str(program.save(tmp_path / "program")), tmp_path / "tools.json"
    tools.write_text(json.dumps([TOOL]), "utf-8-sig")
    options = ["--tools", str(tools), "--tool-choice", "f", "--logprobs", "1", "--json"]
    assert main(["generate", folder, "--prompt", "Hi", "--logit-bias", "5=-1", *options]) == 0
    printed = json.loads(capsys.readouterr().out)
    jsonschema.validate(printed["toolCalls"][0]["function"]["arguments"], SCHEMA)
    assert len(printed["logprobs"]) == printed["newTokens"]
    for saved, cause in [
        ([{"name": "f", "input_schema": SCHEMA}], "rename it to parameters"),
        ([{"function": {"name": "f", "parameters": {"city": {}}}}], "of f cannot be enforced"),
        (None, "holds only null"),
    ]:
        tools.write_text(json.dumps(saved))
        assert main(["generate", folder, "--prompt", "Hi", *options]) == 2
        assert cause in capsys.readouterr().err


@contextlib.contextmanager
def serving(model, **access):
    with contextlib.closing(Server("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=server.serve, args=(model, "tiny", Access(**access)))
        thread.start()
        try:
            with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
                client.models.list()
                yield client
        finally:
            server.stop()
            thread.join()


@pytest.fixture(scope="module")
def client(generator):
    with serving(generator, origins=(SITE,), body_bytes=4096, requests=3) as client:
        yield client


def test_the_server_gives_the_generators_replies(generator, client):
    assert [each.id for each in client.models.list()] == ["tiny"]
    asked = {"model": "tiny", "messages": HELLO, "max_tokens": 12, "temperature": 1, "seed": 3}
    expected = generator.chat(HELLO, max_new_tokens=12, temperature=1, seed=3, logprobs=2).finish()
    whole = client.chat.completions.create(**asked, logprobs=True, top_logprobs=2, n=2)
    first, second = whole.choices
    assert first.message.content == expected.text != second.message.content
    assert first.finish_reason == "length"
    scores = [each.logprob for each in first.logprobs.content]
    assert scores == pytest.approx([each.logprob for each in expected.logprobs], abs=1e-4)
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options=usage)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected.text
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 12)

    def completed(prompt):
        (choice,) = client.completions.create(model="tiny", prompt=prompt, logprobs=1).choices
        assert len(choice.logprobs.tokens) == len(choice.logprobs.text_offset)
        return choice.text

    prompts = ["One", PROMPT, "Three"]
    texts = [generator.complete(prompt, max_new_tokens=16).text for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(completed, prompts)) == texts


def test_choices_open_in_order_whichever_begins_first(generator, client, monkeypatch):
    chat, second = generator.chat, threading.Event()

    def second_first(messages, seed, **settings):
        if seed == 0:
            second.wait(20)
        reply = chat(messages, seed=seed, **settings)
        threading.Timer(0.05, second.set).start()
        return reply

    monkeypatch.setattr(generator, "chat", second_first)
    asked = {"model": "tiny", "messages": HELLO, "n": 2, "seed": 0, "extra_body": {"regex": "ab"}}
    with client.chat.completions.stream(**asked) as stream:
        choices = stream.get_final_completion().choices
    assert [(each.index, each.message.content) for each in choices] == [(0, "ab"), (1, "ab")]


def test_a_search_sets_aside_the_models_temperature(program, device, tmp_path, capsys):
    facts = Generation.of(program)
    facts = replace(facts, settings=replace(facts.settings, temperature=0.7))
    program = replace(program, metadata=facts.as_metadata())
    with wgtorch.Generator(program, device) as generator, serving(generator) as client:
        expected = generator.complete("Hi", num_beams=2, max_new_tokens=4).text
        asked = {"model": "tiny", "prompt": "Hi", "max_tokens": 4, "extra_body": {"num_beams": 2}}
        assert client.completions.create(**asked).choices[0].text == expected
    options = ["--prompt", "Hi", "--raw", "--num-beams", "2", "--max-new-tokens", "4", "--json"]
    assert main(["generate", str(program.save(tmp_path)), *options]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == expected


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_max_length_that_is_the_context_forces_the_end(model, program, device, num_beams):
    facts = replace(Generation.of(program), forced_last=1)
    program = replace(program, metadata=facts.as_metadata())
    asked = {"max_length": 8, "num_beams": num_beams}
    with wgtorch.Generator(program, device, context=8) as generator:
        tokens = generator.generate(PROMPT[:4], **asked).tokens
    assert tokens == greedy(model, PROMPT[:4], **asked, forced_eos_token_id=1, stop_strings=None)


def test_the_server_follows_schemas_and_calls_tools(client):
    ask = {"model": "tiny", "messages": HELLO}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    (choice,) = client.chat.completions.create(**ask, response_format=format).choices
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    with client.chat.completions.stream(**ask, tools=[TOOL], tool_choice="required") as stream:
        (streamed,) = stream.get_final_completion().choices
    (choice,) = client.chat.completions.create(**ask, tools=[TOOL], tool_choice=TOOL).choices
    for each in (choice, streamed):
        assert each.finish_reason == "tool_calls"
        jsonschema.validate(json.loads(each.message.tool_calls[0].function.arguments), SCHEMA)
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Done"}
    said = [*HELLO, choice.message, result]
    assert client.chat.completions.create(model="tiny", messages=said, max_tokens=1).choices


def test_the_servers_guards(client):
    def post(body=None, path="completions", **headers):
        body = json.dumps({"prompt": "a", "max_tokens": 1}) if body is None else body
        return requests.post(f"{client.base_url}{path}", body, headers=headers, timeout=60)

    assert post(Origin=SITE).headers["Access-Control-Allow-Origin"] == SITE
    assert post(" " * 5000, Origin=SITE).headers["Access-Control-Allow-Origin"] == SITE
    called = {"messages": [{"role": "assistant", "tool_calls": [{"function": "f"}]}]}
    for status, cause, response in [
        (400, "must each have a function", post(json.dumps(called), "chat/completions")),
        (403, "--allow-host", post(Host="other.test")),
        (403, "--allow-origin", post(Origin="http://other.test")),
        (403, "--allow-origin", post(Origin="null")),
        (413, "--max-body", post(" " * 5000)),
        (413, "--max-body", post(iter([b" " * 3000] * 2))),
        (400, "truncated", post("{")),
        (400, "unknown field `beam`", post('{"prompt": "a", "beam": 1}')),
        (400, "no room", post(json.dumps({"prompt": "a" * 600, "stream": True}))),
        (400, "embeds nothing", post(path="embeddings")),
        (404, "Not Found", post(path="other")),
    ]:
        assert response.status_code == status
        assert cause in response.json()["error"]["message"]


def test_a_full_queue_refuses_and_a_client_that_leaves_stops_its_work(generator, monkeypatch):
    scheduler, gate, steps = generator._decoder._scheduler, threading.Event(), []
    advance = scheduler.advance

    def slowly(job):
        gate.wait()
        steps.append(time.sleep(0.01))
        advance(job)

    monkeypatch.setattr(scheduler, "advance", slowly)
    endless = {"model": "tiny", "prompt": "a", "max_tokens": 500, "logit_bias": {"70": 100}}
    with serving(generator, requests=1) as client:
        try:
            running = client.completions.create(**endless, stream=True)
            with running, pytest.raises(openai.RateLimitError, match="--max-queue"):
                client.completions.create(**endless)
        finally:
            gate.set()
    with serving(generator) as client, pytest.raises(openai.APITimeoutError):
        client.completions.create(**endless, timeout=0.3)
    assert 0 < len(steps) < 400


def test_a_client_that_leaves_during_its_prompt_stops_it_there(generator, monkeypatch):
    scheduler, steps = generator._decoder._scheduler, []
    advance = scheduler.advance

    def until_it_has_left(job):
        deadline = time.monotonic() + 20
        while not job.closed and time.monotonic() < deadline and not steps:
            time.sleep(0.01)
        steps.append(advance(job))

    monkeypatch.setattr(scheduler, "advance", until_it_has_left)
    with serving(generator) as client:
        client.completions.create(model="tiny", prompt="z" * 400, stream=True).close()
    assert len(steps) <= 1


def test_a_fault_on_the_device_is_not_the_clients(generator, client, monkeypatch):
    monkeypatch.setattr(generator, "_ids", lambda prompt, vocabulary: [999])
    with pytest.raises(openai.InternalServerError, match="out of range"):
        client.completions.create(model="tiny", prompt="a")


@pytest.mark.slow
def test_the_command_serves_an_embedder(tmp_path):
    folder, texts = tmp_path / "embedder", ["A cat.", "A longer text, about a dog."]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=258, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    byte_tokenizer().save_pretrained(tmp_path / "bert")
    tokenizer = str(tmp_path / "bert" / "tokenizer.json")
    options = ["--task", "embedding", "--tokenizer", tokenizer, "-o", str(folder)]
    assert main(["export", f"hf:{tmp_path / 'bert'}", *options]) == 0
    command = [sys.executable, "-m", "wgtorch", "serve", str(folder), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            (url,) = re.findall(r"http://127.0.0.1:\d+/v1", process.stdout.readline())
            answer = openai.OpenAI(base_url=url, api_key="none").embeddings.create(
                model="embedder", input=texts
            )
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, answer.usage.prompt_tokens) == (0, len("".join(texts)))
    with wgtorch.Pipeline(wgtorch.load(folder)) as embed:
        np.testing.assert_allclose(
            [each.embedding for each in answer.data], embed(texts), atol=1e-6
        )


@pytest.mark.slow
def test_schemas_tools_and_the_server_on_a_real_model(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    options = {"context": 256, "chunk": 32, "precision": "fp16", "check": False}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    program = wgtorch.export_generator(model, tokenizer=tokenizer, **options)
    city = {"properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
    city |= {"type": "object", "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "weather", "parameters": city}}
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": city}}
    with wgtorch.Generator(program, device) as generator, serving(generator) as client:

        def asked(text, **options):
            messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
            reply = client.chat.completions.create(model="smol", messages=messages, **options)
            return reply.choices[0].message

        answer = asked("What is the capital of France?", response_format=format)
        assert json.loads(answer.content) == {"city": "Paris"}
        (call,) = asked("What is the weather in Rome?", tools=[tool], tool_choice=tool).tool_calls
        assert json.loads(call.function.arguments) == {"city": "Rome"}
