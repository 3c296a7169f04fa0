"""OpenAI's Responses API."""

import re

from llama_gateway import sse
from llama_gateway.api import fields, openai, tools
from llama_gateway.api.job import Target
from llama_gateway.api.spec import ApiSpec, needs_generator
from llama_gateway.errors import GatewayError
from llama_gateway.serving.dialect import Document
from llama_gateway.serving.usage import Usage


def _check(document: Document, target: Target) -> bool:
    fields.check_input(document)
    return tools.apply_choice(document, target.features.template_caps)


def _read_usage(usage: Usage, record: Document) -> None:
    response = record.get("response")  # An event wraps what a whole answer has at its top.
    openai.read_usage(usage, response if isinstance(response, dict) else record)


def _error_event(error: GatewayError) -> bytes:
    # The API puts the fields at the top, but OpenAI's client raises only on an `error` member.
    details = error.as_dict()
    record = {**details, "type": "error", "code": error.code, "error": details}
    return sse.write_event(record, "error")


SPEC = ApiSpec(
    generates=True,
    missing=needs_generator,
    check=_check,
    read_usage=_read_usage,
    error_event=_error_event,
    closing=re.compile(rb"event: response\.(completed|[\w.]+\.done)|data: \[DONE\]"),
)
