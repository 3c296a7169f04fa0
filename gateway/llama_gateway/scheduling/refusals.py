"""The two ways in which a busy backend says no."""

import math

from llama_gateway.errors import GatewayError


def too_late(wait: float) -> GatewayError:
    message = (
        "This request cannot be answered within its deadline at the present load. Retry "
        "later, ask for fewer tokens, or allow longer (the timeout= custom attribute, or "
        "LLAMA_GATEWAY_DEADLINE)."
    )
    return GatewayError(429, "deadline_unreachable", message, retry_after=_retry_after(wait))


def queue_full(size: int, wait: float) -> GatewayError:
    message = (
        f"{size} requests are already waiting. Retry later or add instances; "
        "LLAMA_GATEWAY_QUEUE_SIZE sets the limit."
    )
    return GatewayError(429, "queue_full", message, retry_after=_retry_after(wait))


def _retry_after(wait: float) -> int:
    return min(60, max(1, math.ceil(wait)))
