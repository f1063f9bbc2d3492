"""The bodies of requests. A field that is not listed here is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from .refusal import Refusal

# The answers to one request: `n` for each of its prompts.
MOST_CHOICES = 128
MOST_MESSAGES = 4096
MOST_STOPS, MOST_STOP_CHARACTERS = 16, 256
MOST_LISTED_TOKENS = 1024
MOST_TOP_TOKENS = 20

# They do not change an answer.
IGNORED = {
    "annotations",
    "include_obfuscation",
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# They are not supported, and these values ask for nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


def listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def as_prompts(value: object) -> object:
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_tokens else listed(value)


def few_enough(value: object) -> object:
    """Before its entries are checked, each of which could be an error."""
    if isinstance(value, dict) and len(value) > MOST_LISTED_TOKENS:
        raise ValueError(f"it has more than {MOST_LISTED_TOKENS} entries")
    return value


Count = Annotated[int, Field(ge=1, lt=2**30)]
Token = Annotated[int, Field(ge=0, lt=2**30)]
Tokens = Annotated[list[Token], Field(fail_fast=True)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_TOKENS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MOST_STOP_CHARACTERS)]
Biases = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")],
    Annotated[float, Field(ge=-100, le=100)],
]
Prompt = Annotated[
    Annotated[str, pydantic.Tag("text")] | Annotated[Tokens, pydantic.Tag("tokens")],
    pydantic.Discriminator(lambda x: "text" if isinstance(x, str) else "tokens"),
]


class Fields(pydantic.BaseModel):
    """A null stands for a field that is left out."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        known = {x.alias or name for name, x in cls.model_fields.items()}
        for name, value in given.items():
            is_harmless = name in IGNORED or value in (None, *NEUTRAL.get(name, ()))
            if name not in known and not is_harmless:
                raise Refusal("it is not supported", name, code="unsupported_parameter")
        return {name: x for name, x in given.items() if x is not None}


class Part(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Part],
        Field(max_length=MOST_MESSAGES, fail_fast=True),
        BeforeValidator(as_parts),
    ]
    name: str | None = None


class Schema(Fields):
    definition: dict[str, Any] = Field({}, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # It always is.


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Fields):
    """What the two routes share."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: int = Field(0, ge=0, lt=2**30)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1, lt=2**30)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: Annotated[Biases, BeforeValidator(few_enough)] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Stop], Field(max_length=MOST_STOPS), BeforeValidator(listed)
    ] = []
    stop_token_ids: Tokens = Field([], max_length=MOST_LISTED_TOKENS)
    ignore_eos: bool = False
    response_format: Format = Format(type="text")


class ChatBody(Body):
    messages: list[Message] = Field(
        min_length=1, max_length=MOST_MESSAGES, fail_fast=True
    )
    logprobs: bool = False
    top_logprobs: TopCount = 0


class CompletionBody(Body):
    prompt: Annotated[
        list[Prompt],
        Field(min_length=1, max_length=MOST_CHOICES, fail_fast=True),
        BeforeValidator(as_prompts),
    ]
    logprobs: TopCount | None = None


B = TypeVar("B", bound=Body)


def parse(kind: type[B], data: bytes) -> B:
    try:
        fields = pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON in UTF-8: {error}") from None
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise Refusal(first["msg"], ".".join(map(str, first["loc"])) or None) from None
