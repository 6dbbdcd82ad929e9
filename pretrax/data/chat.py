"""Renders conversations with a tokenizer's chat template, as `apply_chat_template` does."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from pretrax.data.tokenizer_metadata import get_metadata
from pretrax.errors import PretraxError

Message = tuple[str, str]
"""A role and its content."""

TEMPLATE_DATE = datetime(2024, 7, 26)
"""What `strftime_now` formats. With the real date, a run's token ids would change every day."""


def has_chat_template(tokenizer: Tokenizer) -> bool:
    return "default" in get_metadata(tokenizer).chat_templates


def render_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], add_generation_prompt: bool = False
) -> str:
    """Return the text of `messages`. It includes its markers, so encode it without others."""
    if not has_chat_template(tokenizer):
        raise PretraxError("This run's tokenizer has no default chat template. Give plain text.")
    metadata = get_metadata(tokenizer)
    try:
        return _compile_template(metadata.chat_templates["default"]).render(
            messages=[{"role": role, "content": content} for role, content in messages],
            add_generation_prompt=add_generation_prompt,
            tools=None,
            documents=None,
            **{f"{role}_token": token for role, token in metadata.roles.items()},
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        roles = ", ".join(role for role, _ in messages)
        raise PretraxError(
            f"The chat template cannot render messages with the roles {roles}: {error}"
        ) from error


class _GenerationTag(Extension):
    """Renders the body of {% generation %}, with which a template marks an assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _dump_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Serialize `value` without the HTML escapes of Jinja's own filter."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=4)
def _compile_template(source: str) -> jinja2.Template:
    """Compile `source` in a sandbox, because it comes with a model that may be a stranger's."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _dump_json
    environment.globals["raise_exception"] = _raise_template_error
    environment.globals["strftime_now"] = lambda pattern: TEMPLATE_DATE.strftime(pattern)
    return environment.from_string(source)
