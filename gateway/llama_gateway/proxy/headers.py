"""Which headers cross the gateway, and what SageMaker's custom attributes ask for."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from multidict import CIMultiDict, MultiMapping

from llama_gateway.errors import GatewayError
from llama_gateway.settings import seconds

CUSTOM_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
REQUEST_ID = "X-Request-Id"

_NOT_FORWARDED = frozenset(
    (
        "connection",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        # With it, a stream outlives its caller, and the engine replays it to whoever has the id.
        "x-conversation-id",
    )
)
_ATTRIBUTE = re.compile(r"""(?:^|[,;&\s])(route|timeout)\s*=\s*["']?([^,;&\s"']*)""", re.I)
_SAFE_ID = re.compile(r"[A-Za-z0-9._:-]{1,64}")


def end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    dropped = _NOT_FORWARDED
    if connection := headers.getall("Connection", None):
        dropped = dropped.union(",".join(connection).lower().replace(" ", "").split(","))
    kept = CIMultiDict(headers)
    for name in dropped.intersection(map(str.lower, headers)):
        del kept[name]
    return kept


def media_type_of(headers: Mapping[str, str]) -> str:
    return headers.get("Content-Type", "").partition(";")[0].strip().lower()


def request_id(headers: Mapping[str, str]) -> str:
    """The caller's own id where it is safe to repeat, else a new one."""
    given = headers.get(REQUEST_ID) or headers.get("X-Amzn-SageMaker-Inference-Id")
    return given if given and _SAFE_ID.fullmatch(given) else os.urandom(12).hex()


@dataclass(frozen=True, slots=True)
class Attributes:
    route: str | None = None
    timeout: float | None = None


def custom_attributes(text: str) -> Attributes:
    route = timeout = None
    for name, value in _ATTRIBUTE.findall(text):
        if name.lower() == "timeout":
            timeout = _timeout(value)
        elif value.startswith("/"):  # any other value is the caller's own business
            route = value
    return Attributes(route, timeout)


def _timeout(value: str) -> float:
    try:
        return seconds(value[:-2]) / 1000 if value.endswith("ms") else seconds(value)
    except ValueError as wanted:
        message = f"The custom attribute timeout is {value!r}. Set it to {wanted}."
        raise GatewayError(400, "invalid_timeout", message) from None
