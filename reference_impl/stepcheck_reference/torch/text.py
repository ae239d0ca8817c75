"""Text to tokens and back, by the tokenizer and the chat template in a model's folder."""

import json
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stepcheck_reference.torch.checkpoint import read_json
from stepcheck_reference.torch.errors import ModelError

PLAIN_CLASSES = None, "PreTrainedTokenizerFast", "TokenizersBackend"
"""Transformers' other tokenizer classes have special tokens of their own, which we cannot know."""


class Tokenizer:
    """It needs tokenizer.json. The chat template is read only when a prompt asks for it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing more specific.
            raise ModelError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
        # Some files keep these from training, and would silently change a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's turn, and the template supplies the special tokens."""
        text = self._as_chat(text) if chat else text
        return list(self._tokenizer.encode(text, add_special_tokens=not chat).ids)

    def decode(self, token_ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that tokens add to those they come `after`.

        Alone they could read otherwise: SentencePiece drops the space at the start of a text.
        """
        before, whole = self._decode(after), self._decode([*after, *token_ids])
        # Stray bytes at the start can spoil the last character before them.
        return whole.removeprefix(before) if whole.startswith(before) else self._decode(token_ids)

    def _decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=True))

    def _as_chat(self, text: str) -> str:
        messages = [{"role": "user", "content": text}]
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except ModelError:
            raise
        except Exception as error:  # A template is a stranger's program: it may raise anything.
            raise ModelError(f"cannot use the chat template in {self.folder}: {error}") from error

    @cached_property
    def _template(self) -> Template:
        settings, path = self._settings(), self.folder / "chat_template.jinja"
        source = path.read_text("utf-8-sig") if path.exists() else settings.get("chat_template")
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}.get("default")
        if not source:
            raise ModelError(f"the model in {self.folder} has no chat template")
        sandbox = _sandbox()
        used = meta.find_undeclared_variables(sandbox.parse(source))
        unnamed = used & {"bos_token", "eos_token"} - settings.keys()
        if unnamed and settings.get("tokenizer_class") not in PLAIN_CLASSES:
            raise TemplateError(
                f"it uses {min(unnamed)}, which tokenizer_config.json does not name"
            )
        return sandbox.from_string(source, _special_tokens(settings))

    def _settings(self) -> dict[str, Any]:
        """As in transformers, the map of special tokens wins, unless the settings are newer."""
        paths = (
            self.folder / name for name in ("tokenizer_config.json", "special_tokens_map.json")
        )
        settings, special = (read_json(path) if path.exists() else {} for path in paths)
        return special | settings if "added_tokens_decoder" in settings else settings | special


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its like. Older files give each as an object."""
    return {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def _sandbox() -> ImmutableSandboxedEnvironment:
    """The dialect of Jinja that published templates are written in."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    functions: dict[str, Callable[[str], str]] = {
        "raise_exception": _refuse,
        "strftime_now": datetime.now().strftime,
    }
    sandbox.globals.update(functions)
    sandbox.filters["tojson"] = _to_json
    return sandbox


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
