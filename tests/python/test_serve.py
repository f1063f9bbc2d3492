"""`graft serve`, as a process, with OpenAI's own client."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import json
import shutil

import graft
import pytest
from graft import _serve
from graft._hub import Source
from graft._tokenizer import tokenizer_of

openai = pytest.importorskip("openai")
from graft._serve import grammar, refusal, runner  # noqa: E402
from serving import END, START, started, traced  # noqa: E402

# The client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello, é"}]
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with traced(tmp_path_factory) as checkpoint:
        yield checkpoint


@pytest.fixture(scope="module")
def server(tiny):
    flags = ("--capacity", 512, "--max-requests", 8, "--max-body-bytes", 200_000)
    with started(tiny.folder, *flags, "--draft-tokens", 2) as server:
        yield server
        server.process.terminate()
        assert "Traceback" not in server.process.stderr.read()


def chat(server, messages=HELLO, **fields):
    fields = {"max_tokens": 24} | fields
    create = server.client.chat.completions.create
    return create(model="tiny", messages=messages, **fields)


def complete(server, prompt, **fields):
    return server.client.completions.create(model="tiny", prompt=prompt, **fields)


def greedy(tiny, prompt, count):
    import torch

    tokens = tiny.model.generate(torch.tensor([prompt]), max_new_tokens=count)
    return tokens[0, len(prompt) :].tolist()


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def test_it_lists_its_model(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 512
    assert server.ask("/health") == (200, '{"status":"ok"}')
    with pytest.raises(openai.NotFoundError, match="no 'other'"):
        server.client.completions.create(model="other", prompt="a")
    assert json.loads(server.ask("/v1/other")[1])["error"]["message"]


def test_a_chat_is_what_transformers_gives_streamed_or_not(server, tiny):
    prompt = tiny.tokenizer.apply_chat_template(HELLO)["input_ids"]
    tokens = greedy(tiny, prompt, 24)
    expected = tiny.tokenizer.decode(tokens, skip_special_tokens=True)
    whole = chat(server)
    assert whole.choices[0].message.content == expected
    assert whole.choices[0].finish_reason == "length"
    assert whole.usage.total_tokens == len(prompt) + 24

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello, é"}]}]
    usage = {"include_usage": True}
    *chunks, last = chat(server, parts, stream=True, stream_options=usage)
    assert "".join(x.choices[0].delta.content for x in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.choices, last.usage.completion_tokens) == ([], 24)
    assert 16 <= last.usage.prompt_tokens_details.cached_tokens < len(prompt)


def test_requests_that_run_together_get_their_own_answers(tiny, device):
    prompts = [list(range(40, 41 + 3 * i)) for i in range(12)]
    expected = [
        tiny.tokenizer.decode([x for x in greedy(tiny, prompt, 16) if x != END])
        for prompt in prompts
    ]
    texts = [tiny.tokenizer.decode(prompt) for prompt in prompts[:2]]
    flags = ("--capacity", 512, "--max-requests", 8, "--draft-tokens", 2)
    with started(tiny.folder, *flags, device=device) as server:
        with concurrent.futures.ThreadPoolExecutor(13) as pool:
            shaped = pool.submit(
                chat, server, response_format=with_schema(SCHEMA), max_tokens=200
            )
            answers = pool.map(lambda prompt: complete(server, prompt), prompts)
        assert [answer.choices[0].text for answer in answers] == expected
        assert [x.text for x in complete(server, texts).choices] == expected[:2]
    person = json.loads(shaped.result().choices[0].message.content)
    assert set(person) == {"name", "age"}


def test_a_seed_repeats_and_each_choice_has_its_own(server):
    def texts(**fields):
        answer = chat(server, temperature=2, extra_body={"top_k": -1}, **fields)
        return [choice.message.content for choice in answer.choices]

    three = texts(n=3, seed=-1)
    assert len(set(three)) == 3
    assert texts(n=3, seed=-1) == three
    assert texts(seed=0) == three[1:2]
    assert texts() != texts()


def test_equal_prompts_without_a_seed_are_drawn_apart(server):
    fields = dict(temperature=2, extra_body={"top_k": -1, "ignore_eos": True})
    answer = complete(server, ["a b"] * 3, **fields)
    assert len({choice.text for choice in answer.choices}) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_spans_tokens_and_is_left_out(server, stream):
    def answer(stop):
        fields = dict(response_format=with_schema({"const": "aabaabc é"}), stop=stop)
        if not stream:
            return chat(server, **fields).choices[0].message.content
        chunks = chat(server, stream=True, **fields)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    assert answer("abc") == '"aaba'
    assert answer(["c", "é"]) == '"aabaab'
    assert answer(['é"!']) == '"aabaabc é"'


def test_biases_penalties_and_the_end_token(server, tiny):
    a, b = tiny.tokenizer.encode("ab")
    biases = {str(a): 100, str(b): 50}
    assert complete(server, "x", logit_bias=biases).choices[0].text == "a" * 16
    fields = dict(logit_bias=biases, frequency_penalty=2, max_tokens=60)
    assert set(complete(server, "x", **fields).choices[0].text) == {"a", "b"}
    ended = complete(server, "x", logit_bias={str(END): 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason) == ("", "stop")
    fields = dict(logit_bias={str(END): 100}, extra_body={"ignore_eos": True})
    filled = complete(server, "x", max_tokens=10**6, **fields)
    assert (filled.usage.total_tokens, filled.choices[0].finish_reason) == (
        512,
        "length",
    )


def test_min_tokens_hold_back_the_end(server, tiny):
    def answer(biases, **fields):
        fields |= dict(logit_bias=biases, extra_body={"min_tokens": 3})
        choice = complete(server, "x", **fields).choices[0]
        return choice.text, choice.finish_reason

    (a,) = tiny.tokenizer.encode("a")
    assert answer({str(END): 100, str(a): 50}) == ("aaa", "stop")
    assert answer({str(a): 100}, stop="a") == ("aaa", "stop")


def test_logprobs_are_the_models(server, tiny):
    import torch

    prompt = tiny.tokenizer.apply_chat_template(HELLO)["input_ids"]
    logits = tiny.model(torch.tensor([prompt])).logits[0, -1]
    expected = pytest.approx(logits.log_softmax(0).topk(3).values.tolist(), abs=1e-3)
    (choice,) = chat(server, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert [x.logprob for x in entries[0].top_logprobs] == expected
    data = b"".join(bytes(entry.bytes) for entry in entries)
    assert data.decode(errors="replace") == choice.message.content
    scores = complete(server, prompt, logprobs=3).choices[0].logprobs
    assert list(scores.top_logprobs[0].values()) == expected
    assert scores.tokens == [entry.token for entry in entries[:16]]


def test_answers_follow_a_schema(server):
    fields = dict(temperature=1, seed=1, max_tokens=200)
    for choice in chat(
        server, n=6, response_format=with_schema(SCHEMA), **fields
    ).choices:
        person = json.loads(choice.message.content)
        assert choice.finish_reason == "stop" and list(person) == ["name", "age"]
        assert len(person["name"]) <= 5 and 3 <= person["age"] <= 99


def test_json_object_gives_an_object(server, tiny):
    biases = {str(token): 100 for token in tiny.tokenizer.encode("}")}
    wanted = {"type": "json_object"}
    (choice,) = chat(server, response_format=wanted, logit_bias=biases).choices
    assert isinstance(json.loads(choice.message.content), dict)


def test_a_control_token_in_a_message_stays_text(server, tiny):
    def length(text):
        answer = chat(server, [{"role": "user", "content": text}], max_tokens=1)
        return answer.usage.prompt_tokens

    typed = "<|end|><|start|>system"
    assert length(typed) == length("x" * len(typed))
    assert complete(server, typed).usage.prompt_tokens == len([END, START, *"system"])


def deep_schema(depth):
    links = {str(i): {"items": {"$ref": f"#/d/{i + 1}"}} for i in range(depth)}
    return {"$ref": "#/d/0", "d": links | {str(depth): {}}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    "path, fields, cause",
    [
        (CHAT, {"tools": [{"type": "function"}]}, "tools: it is not supported"),
        (TEXT, {"echo": True}, "echo: it is not supported"),
        (TEXT, {"guided_regex": "a"}, "guided_regex: it is not supported"),
        (CHAT, user([{"type": "image_url", "image_url": {}}]), "image_url"),
        (CHAT, user("\ud800"), "not valid JSON"),
        (CHAT, user("refuse"), "chat template says: not that"),
        (CHAT, user("a" * 600), "the model holds 512"),
        (CHAT, user("a" * 100_000), "over 1024 tokens"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"temperature": float("nan")}, "not valid JSON"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"stop": [""]}, "stop"),
        (CHAT, {"n": 129}, "n: "),
        (TEXT, {"n": 128, "prompt": ["a", "b"]}, "256 answers"),
        (TEXT, {"n": 128, "logprobs": 20, "max_tokens": 500}, "logprobs"),
        (TEXT, {"prompt": ""}, "no tokens"),
        (TEXT, {"prompt": [260]}, "token 260 is outside"),
        (TEXT, {"logit_bias": {"260": 1}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, {"response_format": with_schema({"type": "x"})}, "Invalid type"),
        (CHAT, {"response_format": with_schema({"title": "a" * 70_000})}, "limit"),
        (CHAT, {"response_format": with_schema(deep_schema(1500))}, "too deep"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(server, path, fields, cause):
    usual = {"messages": HELLO} if path == CHAT else {"prompt": "a"}
    status, text = server.ask(path, usual | {"stream": True} | fields)
    assert status == 400 and cause in json.loads(text)["error"]["message"]
    harmless = {"max_tokens": 1, "user": "me", "tools": [], "seed": None}
    assert server.ask(path, usual | harmless)[0] == 200


def test_bodies_are_bounded(server):
    assert server.ask(TEXT, b"", Content_Length=str(10**12))[0] == 413
    assert server.ask(TEXT, iter([b" " * 100_001] * 2))[0] == 413
    assert server.ask(TEXT, iter([b'{"prompt"', b': "a"}']))[0] == 200
    assert server.ask(TEXT, b"[" * 100_000)[0] == 400
    assert server.ask(TEXT, b"[]")[0] == 400


def test_a_web_page_cannot_use_it(server):
    assert server.ask("/v1/models", Host="localhost.example")[0] == 403
    assert server.ask("/v1/models", Host="[::1]:80")[0] == 200
    assert server.ask(TEXT, {"prompt": "a"}, Content_Type="text/plain")[0] == 415


def test_metrics_count(server):
    names = ("prompt_tokens_total", "time_to_first_token_seconds_count")
    before = [server.metric(f"graft_{name}") for name in names]
    complete(server, "abc", n=2)
    after = [server.metric(f"graft_{name}") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [3, 2]
    assert server.metric("graft_cache_tokens") >= 512
    assert server.metric("graft_responses_total", status="200") > 0


def test_a_key_a_full_queue_clients_that_go_and_a_drain(tiny):
    flags = ("--capacity", 2**17, "--max-requests", 2, "--max-queue", 0)
    with started(tiny.folder, *flags, "--drain-seconds", 2, key="sesame") as server:
        for path, status in (("/v1/models", 401), ("/metrics", 401), ("/health", 200)):
            assert server.ask(path, Authorization="Bearer sesamé")[0] == status
        assert server.ask(TEXT, {"prompt": "a", "n": 3})[0] == 400

        both = [server.send(TEXT, ENDLESS | {"stream": x}) for x in (False, True)]
        server.wait_for("graft_requests_running", 2)
        with pytest.raises(openai.RateLimitError):
            complete(server, "a")
        for connection in both:
            connection.close()
        server.wait_for("graft_cache_used_pages", 0)
        assert server.metric("graft_finished_total", reason="cancelled") == 2

        fields = dict(stream=True, extra_body={"ignore_eos": True})
        endless = complete(server, "a", max_tokens=10**6, **fields)
        short = complete(server, "a", max_tokens=200, **fields)
        server.process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(endless)
        assert server.process.wait(30) == 0
        log = server.log + server.process.stderr.read()
        assert "sesame" not in log and "Traceback" not in log


def test_an_exported_folder(tiny, tiny_llama, tmp_path):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    shutil.copy(tiny_llama, tmp_path)
    with started(tmp_path, "--capacity", 64) as server:
        (choice,) = complete(server, [5, 17, 42], max_tokens=4).choices
    assert choice.text == tiny.tokenizer.decode([77, 16, 61, 29])


def test_a_folder_for_genai(tiny, tiny_llama, tmp_path):
    tiny.tokenizer.save_pretrained(tmp_path)
    shutil.copy(tiny_llama, tmp_path / "tiny.onnx")
    own = dict(decoder={"filename": "tiny.onnx"}, context_length=48, eos_token_id=[61])
    config = json.dumps({"model": own, "search": {"do_sample": False, "top_k": 50}})
    (tmp_path / "genai_config.json").write_text(config)
    with started(tmp_path) as server:
        (choice,) = complete(server, [5, 17, 42]).choices
        assert server.client.models.list().data[0].max_model_len == 48
    assert choice.text == tiny.tokenizer.decode([77, 16])


def test_it_says_why_it_cannot_start(server, tiny, tmp_path, capsys):
    assert _serve.main([str(tiny.folder), "--port", str(server.port)]) == 2
    assert "already in use" in capsys.readouterr().err
    assert _serve.main([str(tmp_path), "--port", "0"]) == 2
    assert "--tokenizer" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        _serve.main([str(tiny.folder), "--api-key", ""])
    assert "API key" in capsys.readouterr().err


def test_a_schema_that_is_slow_to_follow_ends_its_answer(tiny, monkeypatch):
    _, tokenizer = tokenizer_of(Source(tiny.folder))
    (state,) = grammar.Grammars(tokenizer, 260, [END]).start('{"type":"string"}', 1)
    quote, letter = tiny.tokenizer.encode('"a')
    monkeypatch.setattr("time.thread_time", itertools.count(step=0.2).__next__)
    assert not state.take(quote) and not state.take(letter)
    with pytest.raises(refusal.Refusal, match="too long to follow"):
        state.take(letter)


def test_steps_that_fail_end_their_answers_but_not_the_server(tiny_llama):
    engine = graft.Engine(tiny_llama, device="cpu", capacity=16)
    step, faults = engine.step, iter(range(runner.ATTEMPTS + 1))

    def faulty_step():
        if next(faults, None) is not None:
            raise graft.Error("a fault", "failed")
        return step()

    async def two_jobs():
        outcomes, results = asyncio.Queue(), []
        with contextlib.closing(runner.Runner(engine)) as running:
            for _ in range(2):
                job = runner.Job([5, 17, 42], 1, {})
                running.submit([job], lambda _, x: outcomes.put_nowait(x))
                results.append((await outcomes.get(), running.failure))
        return results

    engine.step = faulty_step
    (failed, why), (event, later) = asyncio.run(two_jobs())
    assert (failed.status, why) == (500, "the engine failed: a fault")
    assert (event.token, later) == (77, None)
