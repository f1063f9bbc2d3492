"""`graft chat` and `graft serve` on several ranks, with a process for each."""

import contextlib
import json
import pty
import signal
import subprocess
import sys

import pytest
from graft import _chat
from launching import PATIENCE, ending, failure, launched, read_until

openai = pytest.importorskip("openai")
from serving import Server, started, traced  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
# The context starts small, so that a second message outgrows it.
CHAT = (
    "import sys; from graft import _chat; _chat.CONVERSATION_TOKENS = 1;"
    "sys.exit(_chat.main(sys.argv[1:]))"
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its answers never end, and are of letters and the like."""
    with traced(tmp_path_factory, suppress_tokens=list(range(94, 260))) as checkpoint:
        yield checkpoint.folder


def chat(*arguments):
    return [sys.executable, "-c", CHAT, *map(str, arguments)]


def alone(line, text):
    result = subprocess.run(
        line, input=text, capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("prompt", [[], ["-"]])
def test_a_chat_says_what_it_does_on_one_device(tiny, prompt):
    line = chat(tiny, *prompt, "--max-new", 8, "--temperature", 0.7, "--seed", 3)
    text = f"Hello\n{'long ' * 60}\nBye\n"
    wanted = alone([*line, "--device", "cpu"], text).stdout
    assert [len(x) for x in wanted.splitlines()] == [8] * (1 if prompt else 3)
    threads = alone([*line, "--devices", "cpu,cpu", "--split-keys"], text)
    assert threads.stdout == wanted and "on 2 ranks (cpu,cpu)" in threads.stderr
    with launched([[*line, "--devices", "cpu"]] * 3) as (first, *others):
        printed, errors = first.communicate(text, PATIENCE)
        assert (first.returncode, printed) == (0, wanted), errors
        assert list(map(ending, others)) == [(0, "", "")] * 2


def test_ctrl_c_ends_one_answer_and_a_lost_rank_ends_the_prompt(tiny):
    line = chat(tiny, "--devices", "cpu", "--max-new", 30_000)
    keys, terminal = pty.openpty()
    with (
        open(keys, "w", buffering=1) as typed,
        open(terminal) as stdin,
        launched([line] * 3, stdin=stdin) as ranks,
    ):
        first, second, third = ranks
        read_until(first.stderr, "> ")
        for message in ("Hello", "Again"):
            print(message, file=typed)
            assert len(read_until(first.stdout, count=3)) == 3
            for rank in ranks:
                rank.send_signal(signal.SIGINT)
            assert len(read_until(first.stdout, "\n")) < 20_000
            assert read_until(first.stderr, "> ") == "Stopped.\n> "
        third.kill()
        assert failure(first) == failure(second) == "graft: rank 2 has ended"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device", "cpu", "--devices", "cpu,cpu"], "not allowed with"),
        (["--no-split-keys"], "need --devices"),
    ],
)
def test_flags_that_do_not_go_together(capsys, flags, cause):
    with pytest.raises(SystemExit):
        _chat.parse(["model", *flags])
    assert cause in capsys.readouterr().err


@contextlib.contextmanager
def serving(model, count, devices="cpu"):
    line = [sys.executable, "-m", "graft", "serve", model, "--devices", devices]
    with launched([[*line, "--port", 0, "--name", "tiny"]] * count) as ranks:
        read_until(ranks[0].stderr, "tokens a request")
        yield Server(ranks[0], None), ranks


def answers(server):
    schema = {"name": "x", "schema": {"enum": ["left", "right"]}}
    texts = []
    for fields in (
        {"prompt": ["Hello", "é"], "temperature": 0.8, "seed": 3, "n": 2},
        {"prompt": "Hello", "logit_bias": {"40": 100}, "stop": "III"},
        {
            "prompt": "a",
            "response_format": {"type": "json_schema", "json_schema": schema},
        },
    ):
        status, body = server.ask(TEXT, fields)
        assert status == 200, body
        texts += [choice["text"] for choice in json.loads(body)["choices"]]
    return texts


def test_a_server_answers_as_on_one_device_and_drains(tiny):
    with started(tiny) as server:
        wanted = answers(server)
    assert len(set(wanted)) == 6 and json.loads(wanted[-1]) in ("left", "right")
    with serving(tiny, 1, "cpu,cpu") as (server, _):
        assert answers(server) == wanted
    with serving(tiny, 3) as (server, ranks):
        assert answers(server) == wanted
        # Ranks that drew seeds of their own would disagree.
        assert server.ask(TEXT, {"prompt": "a", "temperature": 1})[0] == 200
        fields = ENDLESS | {"max_tokens": 500, "stream": True}
        with contextlib.closing(server.send(TEXT, fields)) as connection:
            response = connection.getresponse()
            for rank in ranks:
                rank.terminate()
            body = response.read().decode()
        assert '"finish_reason":"length"' in body and body.endswith("[DONE]\n\n")
        (code, _, errors), *others = map(ending, ranks)
        assert code == 0 and others == [(0, "", "")] * 2, errors


def test_a_lost_follower_fails_the_answers_and_ends_the_server(tiny):
    with serving(tiny, 3) as (server, (first, second, third)):
        whole = server.send(TEXT, ENDLESS)
        stream = server.send(TEXT, ENDLESS | {"stream": True})
        with contextlib.closing(whole), contextlib.closing(stream):
            server.wait_for("graft_requests_running", 2)
            events = stream.getresponse()
            second.kill()
            response = whole.getresponse()
            assert response.status == 500
            assert "rank 1 has ended" in response.read().decode()
            assert "rank 1 has ended" in events.read().decode().split("data:")[-1]
        assert failure(first) == failure(third) == "graft: rank 1 has ended"


@pytest.mark.parametrize("victim", [0, 1])
def test_an_idle_server_ends_with_a_lost_rank(tiny, victim):
    with serving(tiny, 2) as (_, ranks):
        ranks[victim].kill()
        assert failure(ranks[1 - victim]) == f"graft: rank {victim} has ended"
