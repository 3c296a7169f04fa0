"""Keep heavy work off the event loop, and run many items a few at a time."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import TypeVar, TypeVarTuple

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

SMALL = 64 * 1024  # This many bytes are quicker to handle here than to hand to a thread.

# One thread each: that bounds the memory of half-built documents and of decoded pixels, and a
# slow scan does not hold up a long prompt.
_BODIES = ThreadPoolExecutor(1, "bodies")
_IMAGES = ThreadPoolExecutor(1, "images")

_AHEAD = 16  # Quick items may run ahead of a slow one by this many times the width.


async def offload(size: int, work: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
    """Run `work`, which handles about `size` bytes."""
    if size <= SMALL:
        return work(*args)
    return await asyncio.get_running_loop().run_in_executor(_BODIES, work, *args)


async def offload_image(work: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_IMAGES, work, *args)


async def in_order(
    work: Callable[[Item], Awaitable[Result]], items: Iterable[Item], width: int
) -> AsyncGenerator[Result, None]:
    """Yield the results in the order of `items`, working on `width` of them at a time."""
    turns = asyncio.Semaphore(width)

    async def take_turn(item: Item) -> Result:
        async with turns:
            return await work(item)

    tasks: deque[asyncio.Task[Result]] = deque()

    async def first_result() -> Result:
        # Unshielded, a cancelled first task would let another start before all are cancelled.
        await asyncio.shield(tasks[0])
        return tasks.popleft().result()

    try:
        for item in items:
            tasks.append(asyncio.create_task(take_turn(item)))
            if len(tasks) >= width * _AHEAD:
                yield await first_result()
        while tasks:
            yield await first_result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def all_in_order(
    work: Callable[[Item], Awaitable[Result]], items: Iterable[Item], width: int
) -> list[Result]:
    async with aclosing(in_order(work, items, width)) as results:
        return [result async for result in results]
