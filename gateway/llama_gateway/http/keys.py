"""The API key check, made before a body is read."""

import hmac
from collections.abc import Mapping, Sequence

from llama_gateway.errors import GatewayError


def is_authorized(headers: Mapping[str, str], keys: Sequence[str]) -> bool:
    if not keys:
        return True
    given = headers.get("Authorization") or headers.get("X-Api-Key", "")
    offered = _bytes(given.removeprefix("Bearer "))
    return any(hmac.compare_digest(offered, _bytes(key)) for key in keys)


def missing_key() -> GatewayError:
    return GatewayError(
        401,
        "invalid_api_key",
        "Invalid API Key. Send it as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'. SageMaker "
        "forwards neither header, so an endpoint there must not set a key.",
    )


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
