"""Observers see each part of an answer on its way to the caller, to check it or to edit it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import orjson

from llama_gateway.api.answers import engine_errors
from llama_gateway.api.workers import offload
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.sse import EventBatch
from llama_gateway.wire.types import Events, Head, Outlet, Reply

Output = Reply | EventBatch
Skim = Callable[[bytes], bytes]


@dataclass(frozen=True, slots=True)
class Observer:
    observe: Callable[[Output], Awaitable[Output]]  # It raises to hold the output back.
    # Events of plain text may go through this instead, which spares waking the caller's task.
    skim: Skim | None = None


def unchanged(events: bytes) -> bytes:
    return events


async def observed(events: Events, observers: Sequence[Observer], *, blames: bool) -> Events:
    """With `blames`, an engine's 500 for the caller's own mistake becomes a 400."""
    async with aclosing(events):
        async for event in events:
            if blames and isinstance(event, Reply):
                engine_errors.check_blame(event)
            if observers and isinstance(event, Reply | EventBatch):
                for each in observers:
                    event = await each.observe(event)
            elif observers and isinstance(event, Head) and event.bypass:
                skims = [each.skim for each in observers if each.skim]
                all_skim = len(skims) == len(observers)
                event.bypass = partial(_skimming, skims, event.bypass) if all_skim else None
            yield event


def _skimming(skims: list[Skim], bypass: Callable[[Outlet], None], outlet: Outlet) -> None:
    def write(events: bytes) -> None:
        for skim in skims:
            events = skim(events)
        outlet.write(events)

    bypass(Outlet(outlet.is_free, write))


async def records_of(output: Output) -> list[Document]:
    if isinstance(output, EventBatch):
        return output.records
    if output.status != 200:
        return []
    whole = await offload(len(output.body), orjson.loads, output.body)
    return whole if isinstance(whole, list) else [whole]
