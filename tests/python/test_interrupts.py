"""Signals during long calls, and threads that are in one when Python exits."""

import contextlib
import signal
import subprocess
import sys

import graft
import numpy as np
import pytest

PROMPT = [5, 17, 42]
# Attention over so many tokens takes minutes.
ENDLESS = 1 << 20


@contextlib.contextmanager
def on_alarm(handler, interval=0):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextlib.contextmanager
def interrupted():
    with pytest.raises(KeyboardInterrupt), on_alarm(signal.default_int_handler):
        yield


def ones(tokens):
    return np.broadcast_to(np.float32(1), (1, 1, tokens, 16))


@pytest.fixture
def site(tmp_path):
    path = tmp_path / "site.gir"
    path.write_text("graph(%x: f32[1,1,n,16]) { %o = attention(%x, %x, %x) return %o }")
    return graft.Model(path)


def test_a_kernel_stops_and_the_next_call_is_right():
    x = ones(ENDLESS)
    out = np.zeros(x.shape, x.dtype)
    with interrupted():
        graft.attention(x, x, x, out=out)
    assert not out.all()
    np.testing.assert_allclose(graft.attention(*3 * [ones(999)]), 1, rtol=2e-5)


def test_a_linear_state_is_updated_whole():
    x = np.broadcast_to(np.float32(1), (1, 4, 1 << 18, 64))
    state, totals = np.zeros((1, 4, 64, 64), "f4"), np.zeros((1, 4, 64), "f4")
    with interrupted():
        while True:
            graft.linear_attention(x[:, :, :1], x, x, state=state, normaliser=totals)
    assert len(np.unique(state)) == len(np.unique(totals)) == 1


def test_a_session_stops_and_runs_again(site):
    session = graft.Session(site, device="cpu", arm="fused")
    with interrupted():
        session.run({"x": ones(ENDLESS)})
    np.testing.assert_allclose(session.run({"x": ones(99)})["o"], 1, rtol=2e-5)


def test_verify_stops(site):
    with interrupted():
        graft.verify(site, {"x": ones(4096)}, device="cpu")
    assert graft.verify(site, {"x": ones(9)}, device="cpu")["passed"]


def test_a_feed_that_stops_adds_nothing(tiny_llama):
    decoder = graft.Decoder(tiny_llama, device="cpu", arm="fused", capacity=1 << 18)
    decoder.feed(PROMPT[:1])
    with interrupted():
        decoder.feed([7] * 200_000)
    assert decoder.sequences == [PROMPT[:1]]
    decoder.feed(PROMPT[1:])
    assert decoder.generate(4) == [graft.generate(tiny_llama, PROMPT, 4, device="cpu")]


def test_generation_that_stops_goes_on_from_there(tiny_llama):
    decoder = graft.Decoder(tiny_llama, device="cpu", arm="fused", capacity=1 << 18)
    decoder.feed(PROMPT)
    with interrupted():
        decoder.generate(200_000)
    decoder.generate(2)
    (tokens,) = decoder.sequences
    count = len(tokens) - len(PROMPT)
    whole = graft.generate(tiny_llama, PROMPT, count, device="cpu", arm="fused")
    assert count > 2 and tokens == PROMPT + whole


def test_a_handler_that_returns_lets_the_call_go_on_but_cannot_start_another():
    refusals = []

    def handler(*_):
        try:
            graft.attention(*3 * [ones(1)])
        except graft.Error as error:
            refusals.append(str(error))
        if len(refusals) == 2:
            raise TimeoutError

    with pytest.raises(TimeoutError), on_alarm(handler, 0.01):
        graft.attention(*3 * [ones(ENDLESS)])
    assert "cannot make another" in refusals[0]


EXITING = """
import os, sys, threading, time
import graft, numpy as np

def attend(tokens):
    graft.attention(*3 * [np.ones((1, 1, tokens, 16), "f4")])

def refused():
    try:
        graft.Model("nowhere.onnx")
    except graft.Error:
        pass

def stream():
    decoder = graft.Decoder(sys.argv[1], device="cpu")
    decoder.feed([5])
    started.release()
    decoder.generate(2000, on_token=lambda *_: time.sleep(0.001))

def repeat(work, *arguments):
    started.release()
    while True:
        work(*arguments)

started = threading.Semaphore(0)
for job in [(attend, 64), (attend, 1 << 20), (refused,), (stream,)]:
    threading.Thread(target=repeat, args=job, daemon=True).start()
for _ in range(5):
    started.acquire()
time.sleep(0.1)
sys.exit(7)
"""


def test_python_exits_while_daemon_threads_are_in_calls(tiny_llama):
    command = [sys.executable, "-c", EXITING, tiny_llama]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (7, "")
