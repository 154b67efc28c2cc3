"""Wraps a user's message in a checkpoint's chat template."""

import datetime
import json
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from examples.lm.checkpoints import Model
from examples.lm.files import TEMPLATE, read_json

# A character for private use, which holds the message's place.
_PLACE = "\U000f0000"


def encode(model: Model, message: str) -> list[int]:
    """Returns the tokens that ask for a reply. A special token's name in the message stays text."""
    tokenizer = model.tokenizer
    special = [t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special]
    if not any(name in message for name in special):
        return tokenizer.encode(_render(model, message), add_special_tokens=False).ids
    before, _, after = _render(model, _PLACE).partition(_PLACE)
    tokens = []
    for piece, is_plain in ((before, False), (message, True), (after, False)):
        tokenizer.encode_special_tokens = is_plain
        tokens += tokenizer.encode(piece, add_special_tokens=False).ids
    return tokens


def ended_at_once(number: int, is_chat: bool) -> str:
    """Returns a notice that the model added nothing to a prompt."""
    advice = "" if is_chat else "; a model that is tuned for instructions needs --chat"
    return f"The model ended prompt {number} at once{advice}."


def _render(model: Model, message: str) -> str:
    settings, file = read_json(model.folder / "tokenizer_config.json"), model.folder / TEMPLATE
    template = file.read_text("utf-8-sig") if file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    if not template:
        raise ValueError("the model has no chat template; leave out --chat")
    names = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in settings.items()
        if key.endswith("_token") and isinstance(token, str | dict)
    }
    # The settings, filter and functions that templates get from transformers.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    try:
        return environment.from_string(template).render(
            messages=[{"role": "user", "content": message}],
            add_generation_prompt=True,
            raise_exception=_refuse,
            strftime_now=datetime.datetime.now().strftime,
            **names,
        )
    except jinja2.TemplateError as error:
        raise ValueError(f"the model's chat template failed: {error}") from None


def _refuse(reason: Any) -> NoReturn:
    raise jinja2.TemplateError(reason)
