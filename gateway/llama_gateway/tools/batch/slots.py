"""Ask a gateway how many requests it runs at once. SageMaker passes on only the status document."""

import asyncio
import logging
from typing import Any

import orjson

from llama_gateway.tools.remote import Remote

log = logging.getLogger(__name__)

USUAL_SLOTS = 4  # This is assumed of a server that does not say.

_CALL_SECONDS = 30


async def count_slots(server: Remote, model: str | None, patience: float) -> int:
    """Return 0 if the model is not loaded. A gateway that is still starting is awaited.

    This is a run's first call, so a wrong address or key fails at once.
    """
    for second in range(int(patience) + 1):
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                answer = await server.get("/status.json")
            if answer.status != 503 and (status := orjson.loads(answer.body))["state"] != "loading":
                return _slots(status["models"], model)
        except (TimeoutError, ValueError, KeyError, TypeError):
            break
        if not second:
            log.info("Waiting for %s, which is not ready yet.", server.name)
        await asyncio.sleep(1)
    return USUAL_SLOTS


def _slots(models: list[dict[str, Any]], name: str | None) -> int:
    """Without a name that the status lists, any model may get the records, so the widest counts."""
    named = [each for each in models if name in (each["name"], each["model"])]
    return max((int(each["slots"]) for each in named or models), default=0)
