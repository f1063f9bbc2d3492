"""From a request's fields to what the engine is asked. It runs on a worker thread."""

import json
import secrets
from typing import Any, NamedTuple

from .._errors import reason
from .._text import Detokeniser, encode_chat, encode_raw
from .._tokenizer import Messages
from .choice import Choice
from .fields import MOST_CHOICES, Body, ChatBody, CompletionBody, Format, Message
from .model import Served
from .refusal import Refusal
from .runner import Job

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# OpenAI's default, for /v1/completions alone.
COMPLETION_TOKENS = 16
# A long text is counted in parts of this size, before it is tokenised whole.
PART_CHARACTERS = 1 << 15
# Those of a whole answer are held until it is sent.
MOST_LOGPROBS = 1_000_000


class Order(NamedTuple):
    """`jobs[i]` makes `choices[i]`. Those of one prompt follow each other."""

    body: Body
    jobs: list[Job]
    choices: list[Choice]
    has_logprobs: bool
    schema: str | None  # For `set_grammars`.


def check_model(served: Served, name: str | None) -> None:
    if name not in (None, served.name):
        message = f"this server has {served.name!r}, and no {name!r}"
        raise Refusal(message, "model", status=404, code="model_not_found")


def too_long(served: Served, what: str, field: str) -> Refusal:
    message = f"{what}; the model holds {served.capacity} tokens with the answer"
    return Refusal(message, field, code="context_length_exceeded")


def check_not_huge(served: Served, text: str, field: str) -> None:
    """Megabytes would take seconds. The count is rough, since parts cut tokens."""
    if len(text) <= max(served.capacity, PART_CHARACTERS):
        return
    count = 0
    for start in range(0, len(text), PART_CHARACTERS):
        tokens, _ = served.tokenizer.encode_text(text[start : start + PART_CHARACTERS])
        count += len(tokens)
        if count > 2 * served.capacity:
            raise too_long(served, f"it has over {2 * served.capacity} tokens", field)


def check_tokens(served: Served, tokens: list[int], field: str) -> list[int]:
    if (last := max(tokens, default=0)) >= served.vocabulary:
        message = f"token {last} is outside the vocabulary of {served.vocabulary}"
        raise Refusal(message, field)
    return tokens


def checked_prompt(served: Served, tokens: list[int], field: str) -> list[int]:
    if not tokens:
        raise Refusal("it has no tokens", field)
    if len(tokens) >= served.capacity:
        raise too_long(served, f"it has {len(tokens)} tokens", field)
    return check_tokens(served, tokens, field)


def turn_of(message: Message) -> dict[str, str]:
    role = "system" if message.role == "developer" else message.role
    turn = {"role": role, "content": "\n".join(x.text for x in message.content)}
    return turn if message.name is None else turn | {"name": message.name}


def escaped(served: Served, turns: Messages) -> Messages:
    def check(turns: Messages) -> None:
        texts = (text for turn in turns for text in turn.values())
        check_not_huge(served, "".join(texts), "messages")

    check(turns)
    escape = served.tokenizer.escape
    result = [
        {key: text if key == "role" else escape(text) for key, text in turn.items()}
        for turn in turns
    ]
    # A special token's name, as text, is several tokens.
    if result != turns:
        check(result)
    return result


def chat_prompt(served: Served, body: ChatBody) -> list[int]:
    if not served.facts.template:
        raise Refusal(f"{served.name} has no chat template; use /v1/completions")
    turns = [turn_of(message) for message in body.messages]
    try:
        tokens = encode_chat(served.tokenizer, escaped(served, turns))
    except Refusal:
        raise
    except Exception as error:  # A template is a program, and raises all kinds.
        raise Refusal(reason(error), "messages") from None
    return checked_prompt(served, tokens, "messages")


def text_prompt(served: Served, prompt: str | list[int]) -> list[int]:
    if isinstance(prompt, str):
        check_not_huge(served, prompt, "prompt")
        prompt = encode_raw(served.tokenizer, prompt)
    return checked_prompt(served, prompt, "prompt")


def schema_of(wanted: Format) -> str | None:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        message = "it goes with the type json_schema, which needs it"
        raise Refusal(message, "response_format.json_schema")
    if wanted.json_schema is not None:
        definition = wanted.json_schema.definition
        return json.dumps(definition, ensure_ascii=False, separators=(",", ":"))
    return '{"type":"object"}' if wanted.type == "json_object" else None


def sampling_of(served: Served, body: Body) -> dict[str, Any]:
    """The engine itself has the generation config's min_p and penalty."""
    given = {name: getattr(body, name) for name in SAMPLING}
    settings = served.facts.sampling | {k: x for k, x in given.items() if x is not None}
    if settings.get("top_k") == -1:
        settings["top_k"] = 0
    if settings.get("top_p") == 0:
        settings |= {"top_p": 1, "temperature": 0}
    return settings


def settings_of(served: Served, body: Body) -> dict[str, Any]:
    """For `Engine.add`."""
    biases = {int(token): bias for token, bias in body.logit_bias.items()}
    check_tokens(served, list(biases), "logit_bias")
    # To a schema, such a token is the end.
    is_free = body.response_format.type == "text"
    ignores_eos = body.ignore_eos and is_free
    stop = check_tokens(served, body.stop_token_ids, "stop_token_ids")
    return sampling_of(served, body) | {
        "frequency_penalty": body.frequency_penalty,
        "presence_penalty": body.presence_penalty,
        "logit_bias": biases,
        "stop": stop if ignores_eos else [*stop, *served.stop],
        "ignore_eos": ignores_eos,
        "min_new": body.min_tokens if is_free else 0,
    }


def jobs_of(
    served: Served,
    body: Body,
    prompts: list[list[int]],
    usual_tokens: int | None,
    logprobs: int | None,
) -> list[Job]:
    wanted = body.max_completion_tokens or body.max_tokens or usual_tokens
    settings = settings_of(served, body) | {"logprobs": logprobs}
    jobs = []
    for prompt in prompts:
        seed = secrets.randbits(64) if body.seed is None else body.seed
        max_new = min(wanted or served.capacity, served.capacity - len(prompt))
        for i in range(body.n):
            jobs.append(Job(prompt, max_new, settings | {"seed": (seed + i) % 2**64}))
    if logprobs is not None:
        count = sum(job.max_new for job in jobs) * (logprobs + 1)
        if count > MOST_LOGPROBS:
            message = f"there could be {count}; the limit is {MOST_LOGPROBS}"
            raise Refusal(f"{message}, so lower max_tokens or n", "logprobs")
    return jobs


def set_grammars(served: Served, schema: str, jobs: list[Job]) -> None:
    grammars = served.grammars.start(schema, len(jobs))
    for job, grammar in zip(jobs, grammars, strict=True):
        job.grammar = grammar


def chat_order(served: Served, body: ChatBody) -> Order:
    check_model(served, body.model)
    if body.top_logprobs and not body.logprobs:
        raise Refusal("it needs logprobs to be true", "top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    prompts = [chat_prompt(served, body)]
    jobs = jobs_of(served, body, prompts, served.facts.max_new, logprobs)
    choices = [Choice(Detokeniser(served.tokenizer), body) for _ in jobs]
    return Order(body, jobs, choices, body.logprobs, schema_of(body.response_format))


def completion_order(served: Served, body: CompletionBody) -> Order:
    check_model(served, body.model)
    if (count := body.n * len(body.prompt)) > MOST_CHOICES:
        raise Refusal(f"it asks for {count} answers; the limit is {MOST_CHOICES}", "n")
    prompts = [text_prompt(served, prompt) for prompt in body.prompt]
    jobs = jobs_of(served, body, prompts, COMPLETION_TOKENS, body.logprobs)
    hidden = served.facts.boundaries
    choices = [
        Choice(Detokeniser(served.tokenizer, job.prompt, hidden), body) for job in jobs
    ]
    schema = schema_of(body.response_format)
    return Order(body, jobs, choices, body.logprobs is not None, schema)
