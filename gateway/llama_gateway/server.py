"""The serving process's life: answer 503, start the backends, serve, drain, stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import uvloop

from llama_gateway.arrivals import Acceptor
from llama_gateway.plans import await_plans
from llama_gateway.proxy.backend import Backend
from llama_gateway.proxy.buffers import buffer_limit
from llama_gateway.settings import Settings
from llama_supervisor.machine import read_machine
from llama_supervisor.process.lifetime import reap_orphans, signal_group

if TYPE_CHECKING:
    from llama_gateway.app import App

log = logging.getLogger(__name__)


def serve(
    sockets: Sequence[socket.socket],
    planner: subprocess.Popen[bytes],
    settings: Settings,
    began: float,
) -> None:
    """Returns after a signal. Raises StartupError when there is nothing left to serve with."""
    if os.getpid() == 1:
        threading.Thread(target=reap_orphans, daemon=True).start()
    # While a thread parses a large body, the loop waits this long after each system call.
    sys.setswitchinterval(0.0005)
    uvloop.run(_serve(sockets, planner, settings, began))


async def _serve(
    sockets: Sequence[socket.socket],
    planner: subprocess.Popen[bytes],
    settings: Settings,
    began: float,
) -> None:
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, number)

    backends: list[Backend] = []
    supervising: list[asyncio.Task[Any]] = []

    async def launch() -> float:
        plans = await asyncio.to_thread(await_plans, planner)
        backends.extend(Backend(plan, settings) for plan in plans)
        supervising.extend(asyncio.create_task(each.run()) for each in backends if each.supervisor)
        return time.monotonic()

    signalled = asyncio.create_task(signals.get())
    planning = asyncio.create_task(launch())
    # Importing aiohttp takes as long as loading a small model, so the engine does not wait for it.
    await asyncio.to_thread(import_module, "llama_gateway.app")
    from llama_gateway.app import App
    from llama_gateway.connections import HttpServer

    app = App(settings, buffer_limit(read_machine().memory))
    http = HttpServer(app.handle, settings.client_timeout)
    acceptor = Acceptor(sockets, http)
    try:
        await asyncio.wait([planning, signalled], return_when=asyncio.FIRST_COMPLETED)
        if signalled.done():
            planning.cancel()
            signal_group(planner.pid, signal.SIGKILL)
            return
        prepared, engine = planning.result(), backends[0].plan.engine
        app.metrics.startup.labels("prepare").set(prepared - began)
        app.attach(backends, engine.api_keys if engine else ())
        opening = asyncio.create_task(_open(app, backends, sockets[0], began, prepared))
        await asyncio.wait([signalled, *supervising], return_when=asyncio.FIRST_COMPLETED)
        opening.cancel()
        failed = [] if signalled.done() else [task for task in supervising if task.done()]
        await _drain(app, settings.drain_timeout, signals)
        for task in failed:
            task.result()
    finally:
        for task in (signalled, *supervising):
            task.cancel()
        acceptor.close()
        await asyncio.gather(*supervising, http.shutdown(0.1), return_exceptions=True)
        for backend in backends:
            await backend.close()


async def _open(
    app: "App", backends: Sequence[Backend], listener: socket.socket, began: float, prepared: float
) -> None:
    for backend in backends:
        if backend.supervisor and not await backend.supervisor.ready():
            return
    app.started = True
    now = time.monotonic()
    app.metrics.startup.labels("load").set(now - prepared)
    app.metrics.startup.labels("total").set(now - began)
    gc.freeze()  # what exists now lives for ever, so spare each full collection the walk

    host, port = listener.getsockname()[:2]
    host = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    primary = backends[0]
    key = " -H 'Authorization: Bearer KEY'" if primary.plan.api_key else ""
    if key:
        log.warning(
            "An API key is set. SageMaker cannot forward one, so there every invocation would "
            "get 401: unset it and rely on IAM."
        )
    features = primary.features
    log.info(
        "Ready after %.1f s: %s, %d at a time, with a context of %d tokens. Try:\n"
        "  curl -N http://%s:%d/invocations%s -d '%s'",
        *(now - began, features.model, features.slots, features.context),
        *(host, port, key, _example(primary)),
    )


def _example(backend: Backend) -> str:
    if backend.engine is None or backend.engine.plan.generates:
        return '{"messages": [{"role": "user", "content": "Hello!"}], "stream": true}'
    if backend.engine.plan.reranks:
        return '{"query": "a pet", "documents": ["a cat", "a car"]}'
    return '{"input": "Hello!"}'


async def _drain(app: "App", seconds: float, signals: asyncio.Queue[int]) -> None:
    log.info("Stopping. Accepted requests have %g s to finish; a second signal ends them.", seconds)
    drained, again = asyncio.create_task(app.drain()), asyncio.create_task(signals.get())
    await asyncio.wait([drained, again], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    app.interrupt()
    await asyncio.wait([drained], timeout=1)
    drained.cancel()
    again.cancel()
