"""Ask an engine to save a slot to a file, or to restore one."""

import asyncio
from dataclasses import replace

import orjson
from multidict import CIMultiDict

from llama_gateway.routes import Route
from llama_gateway.serving.dialect import Document
from llama_gateway.serving.replica import Replica
from llama_gateway.serving.transfer import AttemptError
from llama_gateway.serving.types import Call

_LONGEST_WAIT = 120  # The engine acts between two batches, and one batch can be this slow.


async def slot_action(
    replica: Replica, call: Call, slot: int, action: str, name: str
) -> Document | None:
    """The engine's answer, which may be an error, or None if it gave none.

    The action goes under the name of `call`, so that the watchdog and the crash history see it.
    """
    own = replace(
        call,
        route=Route(f"/slots/{slot}", queued=False),
        query=f"action={action}",
        headers=CIMultiDict(),
        body=orjson.dumps({"filename": name}),
        authorized=True,
        continues=call.key,
    )
    transfer, body = replica.begin(own), b""
    try:
        async with asyncio.timeout(_LONGEST_WAIT):
            await transfer.send([own.body])
            while part := await transfer.read():
                body += part
        answer: Document = orjson.loads(body)
    except (AttemptError, TimeoutError, orjson.JSONDecodeError):
        return None
    finally:
        replica.end(transfer)
    return answer
