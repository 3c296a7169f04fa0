"""Text that bypasses the generators must still be checked and edited."""

from contextlib import aclosing, nullcontext

import pytest
from multidict import CIMultiDict

from llama_gateway.api.adapters import renaming
from llama_gateway.api.answers.min_tokens import length_check
from llama_gateway.api.answers.observers import Observer, observed
from llama_gateway.api.answers.single_call import single_call
from llama_gateway.api.schemas.answers import schema_check
from llama_gateway.api.schemas.rewrite import Checked
from llama_gateway.errors import GatewayError
from llama_gateway.wire.sse import EventBatch
from llama_gateway.wire.types import Head, Outlet

UNIQUE = {"type": "array", "uniqueItems": True}


def chunk(text, reason=None, model="base"):
    choice = {"delta": {"content": text}, "finish_reason": reason}
    return EventBatch.of([{"model": model, "choices": [choice]}])


async def stream(observers, first, plain, last):
    """What the caller gets, and whether the middle event took the bypass."""
    head, outlets, sent = Head(200, CIMultiDict()), [], []
    head.bypass = outlets.append

    async def events():
        yield head
        yield first
        if outlets:
            outlets[0].write(plain)
        else:
            yield plain
        yield last

    async with aclosing(observed(events(), observers, blames=False)) as each:
        if bypass := (await anext(each)).bypass:
            bypass(Outlet(lambda: True, sent.append))
        async for event in each:
            sent.append(event)
    return sent, bool(outlets)


@pytest.mark.parametrize(("second", "is_met"), [("2", True), ("1", False)])
async def test_bypassed_text_counts_towards_a_schema(second, is_met):
    check = schema_check({"json_schema": Checked(UNIQUE, UNIQUE, "json_schema")})
    parts = [chunk("[1,"), chunk(second), chunk("]", "stop")]
    with nullcontext() if is_met else pytest.raises(GatewayError, match="uniqueItems"):
        assert await stream([check], *parts) == (parts, True)


async def test_bypassed_text_names_its_adapter():
    request = {"tools": [{}], "parallel_tool_calls": False, "min_tokens": 1}
    observers = [renaming("base", "tuned"), single_call(request), length_check(request)]
    sent = [chunk(text, model="tuned") for text in "abc"]
    assert await stream(observers, *map(chunk, "abc")) == (sent, True)


async def test_nothing_bypasses_an_observer_that_cannot_skim():
    seen, parts = [], list(map(chunk, "abc"))

    async def observe(output):
        seen.append(output)
        return output

    assert await stream([renaming("x", "y"), Observer(observe)], *parts) == (parts, False)
    assert seen == parts
