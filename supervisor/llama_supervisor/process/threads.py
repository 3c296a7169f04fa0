"""Run a call that may never return, as on a hung network disk, without holding up anything."""

import _thread
import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_own_thread(function: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
    """Unlike `asyncio.to_thread`, this cannot use up a pool or keep the process from exiting."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    try:
        _thread.start_new_thread(run, ())  # Thread.start would wait until it gets a core.
    except RuntimeError:  # The limit on threads is reached, and a late answer beats none.
        run()
    return asyncio.wrap_future(outcome)
