"""The rows of an API's table of fields. The tables in docs/responses-and-messages.md list them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llama_gateway.api.translation.builder import ChatBuilder
from llama_gateway.api.translation.parts import as_object, unsupported
from llama_gateway.serving.dialect import Document

_EMPTY: tuple[object, ...] = (None, "", [], {})


@dataclass(frozen=True, slots=True)
class Rule:
    note: str
    apply: Callable[[ChatBuilder, Any, str], None]  # It is given the field's value and its name.


def renamed(chat_name: str) -> Rule:
    def apply(builder: ChatBuilder, value: Any, name: str) -> None:
        builder.chat[chat_name] = value

    return Rule(f"Chat's `{chat_name}`.", apply)


def harmless(reason: str) -> Rule:
    return Rule(f"No effect. {reason}", lambda builder, value, name: None)


def refused(reason: str, *, unless: object = False) -> Rule:
    def apply(builder: ChatBuilder, value: Any, name: str) -> None:
        if value != unless:
            raise unsupported(name, reason)

    return Rule(f"400. {reason}", apply)


AS_IN_CHAT = Rule("As in chat.", lambda builder, value, name: builder.chat.update({name: value}))
ONE_ANSWER = refused("This API gives one answer. Use chat for more.", unless=1)
HOSTED = harmless("It concerns the vendor's own service.")
CACHING = harmless("Prompts are cached without being asked.")


def translate(document: Document, table: Mapping[str, Rule]) -> ChatBuilder:
    """Apply the rules in the table's order. A name such as `text.format` is a member of `text`.

    A field that the table lacks goes to chat as it is, which is how llama.cpp's own fields work.
    """
    known = {name.partition(".")[0] for name in table}
    builder = ChatBuilder({name: value for name, value in document.items() if name not in known})
    for name, rule in table.items():
        outer, _, inner = name.partition(".")
        value = document.get(outer)
        if inner and value not in _EMPTY:
            value = as_object(value, outer).get(inner)
        if value not in _EMPTY:
            rule.apply(builder, value, name)
    builder.finish()
    return builder
