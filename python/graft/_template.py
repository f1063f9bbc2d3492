"""Chat templates. They come with a model, so they run in a sandbox."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils


class Generation(jinja2.ext.Extension):
    """{% generation %} marks the model's turns for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        inside = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(inside, lineno=line)


class Variables(jinja2.utils.Namespace):
    """A namespace that cannot pose as another object by taking special names."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name}")
        super().__setitem__(name, value)


def namespace(*pairs: Any, **named: Any) -> Variables:
    made = Variables()
    for name, value in dict(*pairs, **named).items():
        made[name] = value
    return made


class Dictionaries:
    """`dict` without the class, which would lead a template to other classes."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter is for HTML."""
    layout: dict[str, Any] = {"indent": indent, "separators": separators}
    return json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort_keys, **layout)


class Template:
    """It has the functions and settings that transformers gives one."""

    def __init__(self, text: str, special_tokens: Mapping[str, Any]) -> None:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            extensions=[Generation, jinja2.ext.loopcontrols],
            lstrip_blocks=True,
            trim_blocks=True,
        )
        sandbox.filters["tojson"] = to_json
        sandbox.globals |= {
            "dict": Dictionaries(),
            "namespace": namespace,
            "raise_exception": refuse,
            "strftime_now": lambda format: time.strftime(format),
        }
        self._compiled = sandbox.from_string(text)
        self._given = {**special_tokens, "tools": None, "documents": None}

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Up to where the model's answer starts."""
        return self._compiled.render(
            self._given, messages=list(messages), add_generation_prompt=True
        )
