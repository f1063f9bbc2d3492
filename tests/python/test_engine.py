"""`graft.Engine`."""

import array
import collections
import signal

import graft
import numpy as np
import pytest

REQUESTS = [
    ([5, 17, 42], 9, {}),
    ([9], 12, dict(temperature=1.3, top_k=30, seed=4)),
    (list(range(1, 40)), 5, dict(top_p=0.9, min_p=0.02, seed=2**64 - 1)),
    ([*range(1, 38), 7], 7, dict(repetition_penalty=1.5)),
    ([5, 17, 42], 9, dict(stop=[61])),
]


def run(engine):
    events = collections.defaultdict(list)
    while not engine.idle:
        for event in engine.step():
            events[event.request].append(event)
    return events


def tokens(events):
    return [event.token for event in events]


def next_token(engine):
    while not (events := engine.step()):
        assert not engine.idle
    (event,) = events
    return event.token


@pytest.fixture
def engine(tiny_llama):
    return graft.Engine(tiny_llama, device="cpu", capacity=64)


@pytest.mark.parametrize(
    "options", [{}, dict(max_requests=2, step_tokens=8, prefix_cache=False)]
)
def test_each_request_gets_what_a_decoder_gives_it(tiny_llama, device, options):
    model = graft.Model(tiny_llama)
    engine = graft.Engine(model, device=device, capacity=64, **options)
    assert (engine.capacity, engine.why_unpacked) == (64, "")
    numbers = [engine.add(prompt, count, **own) for prompt, count, own in REQUESTS]
    events = run(engine)
    for number, (prompt, count, own) in zip(numbers, REQUESTS, strict=True):
        alone = graft.generate(model, prompt, count, device=device, **own)
        assert tokens(events[number]) == alone
        last = "stop" if "stop" in own else "length"
        assert [x.finish for x in events[number]] == [None] * (len(alone) - 1) + [last]
    assert engine.stats.generated_tokens == sum(map(len, events.values()))
    assert engine.stats.used_pages == 0


def test_a_checkpoint_with_a_draft_model(make_model):
    folder, _ = make_model("llama")
    engine = graft.Engine(folder, device="cpu", draft=folder, draft_tokens=3)
    number = engine.add([5, 17, 9], 12)
    alone = graft.generate(folder, [5, 17, 9], 12, device="cpu")
    assert tokens(run(engine)[number]) == alone
    assert engine.stats.accepted_tokens > 0


def test_scores_are_the_models_whatever_the_penalties(engine, tiny_llama):
    decoder = graft.Decoder(tiny_llama, device="cpu")
    decoder.feed([5, 17, 42])
    logits = decoder.logits()[0].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits)
    own = dict(logprobs=3, logit_bias={3: 100, 4: 50}, presence_penalty=80)
    number = engine.add([5, 17, 42], 2, **own)
    first, second = run(engine)[number]
    assert (first.token, second.token) == (3, 4)
    assert first.logprob == pytest.approx(expected[3], abs=1e-3)
    assert [token for token, _ in first.top] == list(np.argsort(-expected)[:3])


def test_a_shared_start_is_cached(engine):
    engine.add(range(40), 1)
    run(engine)
    number = engine.add([*range(35), 1], 1)
    assert 32 <= run(engine)[number][0].cached_tokens <= 35


def test_masks_in_every_form(engine):
    number = engine.add([5, 17, 42], allowed=[40])
    assert next_token(engine) == 40
    for token, mask in [
        (31, np.array([-(2**31)], np.int32)),
        (33, np.array([[0, 2]], np.uint32)),
        (34, np.array([0, 9, 4, 9], np.int32)[::2]),
        (2, array.array("I", [4])),
    ]:
        engine.allow(number, mask=mask)
        assert next_token(engine) == token
    engine.allow(number, np.array([70], np.int32))
    assert next_token(engine) == 70
    for mask in (np.ones(2, np.int64), np.ones((2, 2), np.int32), np.ones(0, "i"), "a"):
        with pytest.raises(graft.Error, match="a mask must be"):
            engine.allow(number, mask=mask)
    assert engine.cancel(number) and not engine.cancel(number) and engine.idle
    with pytest.raises(graft.Error) as refusal:
        engine.allow(number)
    assert refusal.value.code == "not_found"


@pytest.mark.parametrize(
    "prompt, options, cause",
    [
        ([], {}, "empty|no tokens"),
        ([10**6], {}, "1000000"),
        ([1] * 65, {}, "64"),
        ([1], dict(max_new=0), "max_new"),
        ([1], dict(top_p=0), "top_p"),
        ([1], dict(logprobs=21), "21"),
        ([1], dict(allowed=[-1]), "allowed token -1"),
        ([1], dict(allowed=[]), "allow"),
        ([1], dict(frequency_penalty=float("nan")), "penalt"),
    ],
)
def test_a_bad_request_is_refused(engine, prompt, options, cause):
    with pytest.raises(graft.Error, match=cause):
        engine.add(prompt, **options)
    assert engine.idle


def test_an_interrupt_loses_no_token(engine, tiny_llama, monkeypatch):
    """A signal's handler runs as soon as the library has returned."""

    class Interrupted:
        def __getattr__(self, name):
            return getattr(handle, name)

        def step(self):
            handle.step()
            signal.default_int_handler(signal.SIGINT, None)

    handle, number = engine._handle, engine.add([5, 17, 42], 4)
    with monkeypatch.context() as patch:
        patch.setattr(engine, "_handle", Interrupted())
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                engine.step()
    assert tokens(run(engine)[number]) == [77, 16, 61, 29]
