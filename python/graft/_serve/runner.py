"""The one thread that uses the engine, and the jobs that it is handed."""

import asyncio
import contextlib
import dataclasses
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._engine import Engine, Event
from .._errors import Error, reason
from .._lockstep import CHECK_SECONDS, Leader
from .._store import say
from .grammar import Grammar
from .refusal import Refusal

# After so many steps in a row have failed, the jobs that are in the engine do.
ATTEMPTS = 3

Outcome: TypeAlias = Event | Refusal


@dataclasses.dataclass(eq=False)
class Job:
    """One answer. Once it is submitted, `grammar` and `request` are the runner's."""

    prompt: list[int]
    max_new: int
    settings: dict[str, Any]
    grammar: Grammar | None = None
    request: int | None = None


# On the event loop, it gets each outcome with its job's place among those submitted.
Listener: TypeAlias = Callable[[int, Outcome], None]


def refusal_of(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    codes = ("invalid_argument", "out_of_range", "unsupported")
    is_clients = isinstance(error, Error) and error.code in codes
    return Refusal(reason(error), status=400 if is_clients else 500)


def deliver(outcomes: list[tuple[Callable[[Outcome], None], Outcome]]) -> None:
    for listener, outcome in outcomes:
        listener(outcome)


class Runner:
    """Its public members are for the event loop, within which it is made."""

    def __init__(self, engine: Engine) -> None:
        self.stats = engine.stats
        # Why the engine's last jobs failed, until a step succeeds.
        self.failure: str | None = None
        # Which rank has ended or stalled. The engine is of no use after that.
        self.loss: Error | None = None
        self._engine = engine
        self._leader = Leader(engine)
        # The followers are then past the signals that would have ended them.
        self._leader.check()
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._jobs: dict[int, tuple[Job, Callable[[Outcome], None]]] = {}
        self._outbox: list[tuple[Callable[[Outcome], None], Outcome]] = []
        self._failed_steps = 0
        self._is_running = True
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Job], listener: Listener) -> None:
        for place, job in enumerate(jobs):
            own = functools.partial(listener, place)
            self._commands.put(functools.partial(self._add, job, own))

    def cancel(self, job: Job) -> None:
        """It may have ended. Outcomes that are on their way still arrive."""
        self._commands.put(functools.partial(self._drop, job))

    def end_all(self, refusal: Refusal) -> None:
        self._commands.put(functools.partial(self._fail_all, refusal))

    def close(self) -> None:
        """Raises if a rank was lost."""
        self._is_running = False
        self._commands.put(lambda: None)
        self._thread.join()
        if self.loss is not None:
            raise self.loss
        self._leader.dismiss()

    def _run(self) -> None:
        while self._is_running:
            if not self._jobs:
                self._await_command()
            try:
                for _ in range(self._commands.qsize()):
                    self._commands.get()()
                if self._jobs:
                    self._step()
            except Exception as error:  # Without this thread, all would wait forever.
                self._note_failure(error)
            self.stats = self._engine.stats
            if self._outbox:
                self._loop.call_soon_threadsafe(deliver, self._outbox)
                self._outbox = []

    def _await_command(self) -> None:
        patience = CHECK_SECONDS if self._engine.ranks > 1 else None
        try:
            command = self._commands.get(timeout=patience)
        except queue.Empty:
            command = self._check_ranks
        command()

    def _check_ranks(self) -> None:
        try:
            self._leader.check()
        except Error as error:
            self.loss = error
            self.failure = f"the engine failed: {reason(error)}"
            self._fail_all(Refusal(self.failure, status=500))

    def _note_failure(self, error: Exception) -> None:
        self._check_ranks()
        if self.loss is not None:
            return
        self._failed_steps += 1
        if self._failed_steps % ATTEMPTS == 0:
            self.failure = f"the engine failed: {reason(error)}"
            say(f"graft: {self.failure}")
            self._fail_all(Refusal(self.failure, status=500))

    def _add(self, job: Job, listener: Callable[[Outcome], None]) -> None:
        mask = job.grammar.mask if job.grammar else None
        try:
            job.request = self._leader.call(
                self._engine.add, job.prompt, job.max_new, mask=mask, **job.settings
            )
        except Exception as error:
            self._outbox.append((listener, refusal_of(error)))
            self._check_ranks()
        else:
            self._jobs[job.request] = job, listener

    def _drop(self, job: Job) -> None:
        if job.request in self._jobs:
            del self._jobs[job.request]
            # It fails only if a rank is lost, which the next check or step finds.
            with contextlib.suppress(Error):
                self._leader.call(self._engine.cancel, job.request)

    def _fail_all(self, refusal: Refusal) -> None:
        for job, listener in list(self._jobs.values()):
            self._outbox.append((listener, refusal))
            self._drop(job)

    def _step(self) -> None:
        events = self._leader.call(self._engine.step)
        self._failed_steps, self.failure = 0, None
        for event in events:
            if event.request not in self._jobs:
                continue
            job, listener = self._jobs[event.request]
            try:
                outcome: Outcome = self._follow(job, event)
            except Exception as error:
                outcome = refusal_of(error)
            self._outbox.append((listener, outcome))
            if isinstance(outcome, Refusal) or outcome.finish:
                self._drop(job)

    def _follow(self, job: Job, event: Event) -> Event:
        """Sets the mask for the job's next token, before the next step."""
        if event.error is not None:
            raise Refusal(reason(event.error), status=500)
        if job.grammar is None or event.finish == "stop":
            return event
        if job.grammar.take(event.token):
            return event._replace(finish="stop")
        if not event.finish:
            self._leader.call(self._engine.allow, event.request, mask=job.grammar.mask)
        return event
