"""Anthropic's Messages API."""

import re

from llama_gateway import sse
from llama_gateway.api import fields, tools
from llama_gateway.api.job import Target
from llama_gateway.api.spec import ApiSpec, needs_generator
from llama_gateway.errors import GatewayError
from llama_gateway.serving.dialect import Document
from llama_gateway.serving.usage import Usage, count

_ERROR_TYPES = {400: "invalid_request_error", 503: "overloaded_error"}


def _check(document: Document, target: Target) -> bool:
    changed = fields.check_messages(document)
    return changed | tools.apply_choice(document, target.features.template_caps, _set_tool_choice)


def _set_tool_choice(document: Document, mode: str) -> None:
    if mode == "none":  # The engine would read this as auto.
        document.pop("tools", None)
    else:
        document["tool_choice"] = {"type": "any" if mode == "required" else mode}


def _read_usage(usage: Usage, record: Document) -> None:
    """A stream gives the prompt's counts in its first event, and the answer's near its end."""
    message = record.get("message")
    given = (message if isinstance(message, dict) else record).get("usage")
    if isinstance(given, dict) and "input_tokens" in given:
        usage.cached = count(given, "cache_read_input_tokens")
        usage.prompt = usage.cached + count(given, "input_tokens")
    usage.generated = count(given, "output_tokens") or usage.generated
    usage.read_timings(record)


def _error_event(error: GatewayError) -> bytes:
    details = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": error.message}
    return sse.write_event({"type": "error", "error": details}, "error")


SPEC = ApiSpec(
    generates=True,
    missing=needs_generator,
    check=_check,
    read_usage=_read_usage,
    error_event=_error_event,
    closing=re.compile(rb"event: (content_block_stop|message_delta|message_stop)"),
)
