"""Keep one child ready.

    STARTING ──> READY <──> RESTARTING
        └──────────┴────────────┴──────> STOPPED

A child that fails on its first start is not tried again, since the same settings would fail in
the same way. After any later exit, the owner says when to restart it, or gives up. A
restart that a shortage prevents, such as of descriptors, is tried until it works.
"""

import asyncio
import errno
import logging
import os
import time
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol

from llama_supervisor.errors import StartupError
from llama_supervisor.launch import LaunchPlan
from llama_supervisor.process.child import Child, spawn
from llama_supervisor.process.exits import explain_exit
from llama_supervisor.process.threads import in_own_thread

log = logging.getLogger(__name__)

NEVER_READY = "It never became ready."
_LONGEST_LOAD = 3600  # SageMaker allows a start no longer than this.
_LONGEST_SPAWN_PAUSE = 10
_DISK_SECONDS = 1
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC)


class State(Enum):
    STARTING = auto()
    READY = auto()
    RESTARTING = auto()
    STOPPED = auto()


class Owner(Protocol):
    """Whoever sends the child its work."""

    async def make_folders(self) -> None:
        """Make the folders that the child needs, or raise OSError."""

    async def check_files(self) -> None:
        """Raise StartupError if the command would no longer load what it was planned for."""

    async def probe(self) -> bool:
        """Say whether the child can serve. This must return within seconds."""

    def on_state(self, state: State) -> None: ...

    def on_crash(self, code: int, uptime: float) -> float:
        """Return the seconds to wait before the restart, or raise StartupError to give up."""


class Supervisor:
    def __init__(self, name: str, plan: LaunchPlan, owner: Owner, stall_timeout: float) -> None:
        self.state = State.STARTING
        self.child: Child | None = None
        self.failure: Exception | None = None  # This says why it stopped, unless on purpose.
        self._name = name
        self._plan = plan
        self._owner = owner
        self._stall_timeout = stall_timeout
        self._changed = asyncio.Event()
        self._kill_reason: str | None = None
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once the child is ready. Raises StartupError if it never will be."""
        self._task = asyncio.create_task(self._supervise())
        await self._changed.wait()
        if self.state is State.STOPPED:
            raise self.failure or StartupError(f"Backend '{self._name}' was stopped as it loaded.")

    async def stop(self) -> None:
        """End the child on purpose. The owner hears of no crash."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self.child:
            await self.child.stop()

    def kill(self, reason: str) -> None:
        """Kill a child that is stuck. It is then restarted like one that crashed."""
        if self.child:
            self._kill_reason = reason
            self.child.kill()

    async def has_lost(self, child: Child, within: float) -> bool:
        """Say whether `child` has exited, or does so within some seconds."""
        if child is self.child and self.state is State.READY:
            try:
                await asyncio.wait_for(self._changed.wait(), within)
            except TimeoutError:
                return False
        return True

    async def _supervise(self) -> None:
        try:
            while True:
                await asyncio.sleep(await self._run_once())
        except Exception as error:
            self.failure = error
            if self.child:
                self.child.kill()
                await self.child.stop()
        finally:
            self._enter(State.STOPPED)

    async def _run_once(self) -> float:
        """Start the child and wait for its exit. Returns the pause before the next start."""
        self._kill_reason = None
        self.child = child = await self._spawn()
        uptime = 0.0
        if await self._load(child):
            await self._owner.check_files()
            self._enter(State.READY)
            since = time.monotonic()
            await asyncio.shield(child.exit)
            uptime = time.monotonic() - since
        code = await asyncio.shield(child.exit)
        has_lost_socket = False
        with suppress(TimeoutError):  # A hung disk must not hide the exit.
            async with asyncio.timeout(_DISK_SECONDS):
                await self._owner.check_files()  # If a file has changed, the exit is no crash.
                has_lost_socket = await self._has_lost_socket()
        # Nothing is awaited from here to `on_crash`, so it runs before any request is sent again.
        if self.state is State.READY:
            self._enter(State.RESTARTING)
        if uptime and self._kill_reason and has_lost_socket:
            cause = await self._cause(child, code)
            log.warning("%s Its socket had been removed. Restarting it now.", cause)
            return 0
        try:
            if self.state is State.STARTING:
                raise StartupError(NEVER_READY)
            delay = self._owner.on_crash(code, uptime)
        except StartupError as verdict:
            cause = await self._cause(child, code)
            lines = child.output.last_lines or "  (none)"
            raise StartupError(f"{cause} {verdict} Its last lines:\n{lines}") from None
        cause = await self._cause(child, code)
        output = child.output
        unseen = "" if output.is_heard else f" Its last lines:\n{output.last_lines or '  (none)'}"
        log.error("%s Restarting it in %.1f s.%s", cause, delay, unseen)
        return delay

    async def _spawn(self) -> Child:
        pause = 0.5
        while True:
            await self._owner.check_files()
            try:
                await self._owner.make_folders()
                return await spawn(self._name, self._plan)
            except OSError as error:
                problem = f"Backend '{self._name}' cannot run {self._plan.argv[0]}: {error}."
                is_hopeless = error.errno not in _SHORTAGES and pause == _LONGEST_SPAWN_PAUSE
            if self.state is State.STARTING or is_hopeless:
                raise StartupError(f"{problem} Check that the program is installed and executable.")
            log.error("%s Trying again in %g s.", problem, pause)
            await asyncio.sleep(pause)
            pause = min(_LONGEST_SPAWN_PAUSE, 2 * pause)

    async def _has_lost_socket(self) -> bool:
        socket = self._plan.socket
        return socket is not None and not await in_own_thread(os.path.exists, socket)

    async def _cause(self, child: Child, code: int) -> str:
        await child.stop()  # Its last output may name the cause.
        reason = self._kill_reason or explain_exit(code, child.output.last_lines)
        return f"Backend '{self._name}' {reason}"

    async def _load(self, child: Child) -> bool:
        """Probe until the child is ready or gone. One that does nothing for too long is killed."""
        began = active = sampled = time.monotonic()
        seen = ""
        while not child.exit.done():
            if await self._owner.probe():
                return not child.exit.done()
            now = time.monotonic()
            if now - sampled >= 1:
                sampled = now
                if await child.was_busy() or child.output.last_lines != seen:
                    active, seen = now, child.output.last_lines
            if now - active > self._stall_timeout + 1 or now - began > _LONGEST_LOAD:
                self.kill(
                    f"did not answer on {self._plan.health_path} in {now - began:.0f} s, and was "
                    "killed. If it is only slow, raise LLAMA_GATEWAY_STALL_TIMEOUT."
                )
            # Probe often at first, so that a quick start is seen at once.
            await asyncio.wait([child.exit], timeout=min(0.25, 0.01 + (now - began) / 50))
        return False

    def _enter(self, state: State) -> None:
        self.state = state
        self._changed.set()
        self._changed = asyncio.Event()
        self._owner.on_state(state)
