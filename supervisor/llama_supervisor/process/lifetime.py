"""Tie other processes' lives to ours: none outlives us, and none is left a zombie."""

import asyncio
import ctypes
import os
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llama_supervisor.process.threads import in_own_thread

_PR_SET_PDEATHSIG = 1
_HEADER_BYTES = 4096

# The event loop collects the exits of these children, so the reaper must leave them alone.
_started: set[asyncio.subprocess.Process] = set()
_starting: set[object] = set()  # These children may exist, but their ids are not yet known.


async def start_process(*argv: str, **options: Any) -> asyncio.subprocess.Process:
    """The one way for the serving process to start a child. Call it only on the event loop."""
    search_path = os.pathsep.join(os.get_exec_path(options.get("env")))
    await in_own_thread(_read_ahead, argv[0], search_path, options.get("cwd"))
    _started.difference_update([each for each in _started if each.returncode is not None])
    _starting.add(token := object())
    try:
        process = await asyncio.create_subprocess_exec(
            *argv,
            start_new_session=True,  # Ctrl-C must reach us alone, so that we can drain.
            preexec_fn=die_with_parent(),
            **options,
        )
    finally:
        _starting.remove(token)
    _started.add(process)
    return process


def _read_ahead(program: str, search_path: str, folder: str | None) -> None:
    """Bring into the kernel's caches what a start reads from disk.

    The loop waits until the child has begun to run its program, so a slow disk would hold up
    every request. A thread cannot start the child instead, which would die with that thread.
    """
    with suppress(OSError):  # The start itself reports what is wrong.
        Path(folder or ".").stat()
        if found := shutil.which(program, path=search_path):
            with Path(found).open("rb") as file:
                file.read(_HEADER_BYTES)


def die_with_parent() -> Callable[[], None] | None:
    """A `preexec_fn` by which Linux kills the child when we die, even of SIGKILL."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl  # looked up here: after fork, the loader's lock may be held
    parent = os.getpid()

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    return arrange


def signal_group(leader: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


async def reap_orphans() -> None:
    """As PID 1, collect the exited processes that we inherit. This runs for ever."""
    while True:
        reap_unknown_children()
        await asyncio.sleep(1)


def reap_unknown_children() -> None:
    """Look at each zombie before taking it, since waitpid(-1) could take an engine's status."""
    known = {each.pid for each in _started if each.returncode is None}
    with suppress(ChildProcessError):
        while not _starting:
            zombie = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if zombie is None or zombie.si_pid in known:
                return
            os.waitpid(zombie.si_pid, os.WNOHANG)
