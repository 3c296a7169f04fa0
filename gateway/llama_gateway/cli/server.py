"""The serving process's life: answer 503, load the models, serve, drain and stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop

from llama_gateway.api import defaults
from llama_gateway.cli import greeting
from llama_gateway.cli.hangup import watch_hangups
from llama_gateway.config.declarations import Declarations, read_declarations
from llama_gateway.config.settings import Settings
from llama_gateway.http.accept import Acceptor
from llama_gateway.http.descriptors import connection_limits
from llama_gateway.http.listen import socket_folder
from llama_gateway.models.registry import Registry
from llama_gateway.models.reload import Reloader
from llama_gateway.replicas.prompts.leftovers import claimed
from llama_gateway.telemetry.logs import is_calm, log_in_background
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.telemetry.tracing import configured_tracer
from llama_supervisor.machine import read_machine
from llama_supervisor.process.lifetime import reap_orphans
from llama_supervisor.process.output import Output

if TYPE_CHECKING:
    from llama_gateway.http.app import App

log = logging.getLogger(__name__)


def serve(
    sockets: Sequence[socket.socket], arguments: Sequence[str], settings: Settings, began: float
) -> None:
    """Return after a signal. Raises StartupError if a model cannot be loaded or kept running."""
    # While a thread parses a large body, the loop waits this long after each system call.
    sys.setswitchinterval(0.0005)
    with socket_folder() as folder, claimed(Path(folder)):
        uvloop.run(_serve(sockets, arguments, settings, folder, began))


async def _serve(
    sockets: Sequence[socket.socket],
    arguments: Sequence[str],
    settings: Settings,
    folder: str,
    began: float,
) -> None:
    log_writer = log_in_background()
    limits = connection_limits(settings.queue_size)
    reaper = asyncio.create_task(reap_orphans()) if os.getpid() == 1 else None
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    signalled = asyncio.create_task(signals.get())
    machine = read_machine(allowed=settings.memory)
    registry = Registry(settings, machine, Metrics(lambda: log_writer.dropped), folder, _warm)
    read = partial(_read, arguments, settings)
    loading = asyncio.create_task(_load(registry, read, began))
    reloader = Reloader(registry, read)
    closed = asyncio.create_task(watch_hangups(reloader.ask))
    background: list[asyncio.Task[Any]] = [signalled, closed, loading]
    if is_calm():
        Output.quiet = True
        counter = asyncio.create_task(greeting.show_loading(registry))
        loading.add_done_callback(lambda _: counter.cancel())
    # Importing aiohttp takes as long as loading a small model, so the two run side by side.
    await asyncio.to_thread(import_module, "llama_gateway.http.app")
    from llama_gateway.http.app import App
    from llama_gateway.http.connection import HttpServer

    tracer = await asyncio.to_thread(configured_tracer, os.environ)
    app = App(registry, reloader, settings, limits.requests, tracer)
    http = HttpServer(app.handle, settings.client_timeout, limits.connections)
    acceptor = Acceptor(sockets, http)
    endings: list[asyncio.Future[Any]] = [signalled, closed, registry.reconciler.failure]
    try:
        await asyncio.wait([loading, *endings], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            loading.result()
            app.start()
            background.append(asyncio.create_task(reloader.run()))
            gc.freeze()  # Most of what exists now lives for ever, so collections can skip it.
            await greeting.announce(registry, settings, sockets[0], time.monotonic() - began)
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        failure = (
            None if signalled.done() or closed.done() else registry.reconciler.failure.result()
        )
        await _drain(app, settings.drain_timeout, signals)
        if failure:
            raise failure
    finally:
        for task in background:
            task.cancel()
        acceptor.close()
        await asyncio.gather(*background, http.shutdown(0.1), return_exceptions=True)
        await registry.close()
        if tracer:
            tracer.close()
        if reaper:
            reaper.cancel()


def _read(arguments: Sequence[str], settings: Settings) -> Declarations:
    declared = read_declarations(arguments, settings.config, settings.replicas, settings.warm)
    defaults.check(declared.backends)
    return declared.allowing_no_model() if settings.multi_model else declared


async def _warm(*arguments: Any) -> None:
    # The API's modules are imported while the engine loads, and must not delay its start.
    module = await asyncio.to_thread(import_module, "llama_gateway.api.pipeline.warm")
    await module.warm(*arguments)


async def _load(registry: Registry, read: Callable[[], Declarations], began: float) -> None:
    phases, planned = registry.metrics.startup, began

    def on_planned() -> None:
        nonlocal planned
        planned = time.monotonic()
        phases.labels("prepare").set(planned - began)

    await registry.declare(read, on_planned)
    phases.labels("load").set(time.monotonic() - planned)
    phases.labels("total").set(time.monotonic() - began)


async def _drain(app: "App", seconds: float, signals: asyncio.Queue[int]) -> None:
    log.info("Stopping. Accepted requests have %g s to finish; a second signal ends them.", seconds)
    drained, again = asyncio.create_task(app.drain()), asyncio.create_task(signals.get())
    await asyncio.wait([drained, again], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    app.interrupt()
    await asyncio.wait([drained], timeout=1)
    drained.cancel()
    again.cancel()
