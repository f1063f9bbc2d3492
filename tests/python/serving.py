"""A tiny checkpoint with a byte-level tokenizer, and `graft serve` on it."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
import types

import graft
import openai
import pytest
from graft._hub import Source
from graft._tokenizer import tokenizer_of
from prometheus_client.parser import text_string_to_metric_families

TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.content == 'refuse' %}{{ raise_exception('not that') }}{% endif %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|start|>assistant\n"
)
START, END = 256, 257


def save_checkpoint(folder):
    """Each byte is a token. Returns transformers' tokenizer and model."""
    import tokenizers
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: i for i, letter in enumerate(letters)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=TEMPLATE, eos_token="<|end|>"
    )
    tokenizer.save_pretrained(folder)
    sizes = dict(vocab_size=260, hidden_size=32, intermediate_size=32, head_dim=16)
    sizes |= dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    config = transformers.LlamaConfig(
        **sizes, max_position_embeddings=2**17, initializer_range=0.3, eos_token_id=END
    )
    transformers.set_seed(1)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return tokenizer, model


@contextlib.contextmanager
def traced(tmp_path_factory, **generation):
    """The checkpoint is traced here, so that no server has to import PyTorch."""
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("tiny")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAFT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("GRAFT_API_KEY", raising=False)
        tokenizer, model = save_checkpoint(folder)
        model.generation_config.update(**generation)
        model.generation_config.save_pretrained(folder)
        graft.Model(folder)
        tokenizer_of(Source(folder))
        yield types.SimpleNamespace(folder=folder, tokenizer=tokenizer, model=model)


class Server:
    def __init__(self, process, key):
        self.process = process
        self.log = ""
        while not (found := re.search(r"at (http://127.0.0.1:(\d+)/v1)", self.log)):
            line = process.stderr.readline()
            assert line, self.log
            self.log += line
        self.port = int(found[2])
        self.headers = {"Content-Type": "application/json"}
        self.headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self.client = openai.OpenAI(
            base_url=found[1], api_key=key or "none", max_retries=0, timeout=60
        )

    def send(self, path, body=None, **headers):
        """The connection, whose response has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): x for name, x in headers.items()}
        method = "GET" if body is None else "POST"
        connection.request(method, path, data, self.headers | headers)
        return connection

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(x.value for x in samples if (x.name, x.labels) == (name, labels))

    def wait_for(self, name, value):
        deadline = time.monotonic() + 30
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is not {value}"
            time.sleep(0.01)


@contextlib.contextmanager
def started(model, *flags, key=None, device="cpu"):
    line = [sys.executable, "-m", "graft", "serve", model, "--port", 0, *flags]
    line += ["--device", device, "--name", "tiny", *(["--api-key", key] if key else [])]
    line = list(map(str, line))
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process, key)
        finally:
            process.kill()
