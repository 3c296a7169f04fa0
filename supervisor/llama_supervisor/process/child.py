"""One run of a child process: its output, its use of the machine, and its end."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from functools import partial

import psutil

from llama_supervisor.launch import LaunchPlan
from llama_supervisor.process.lifetime import signal_group, start_process
from llama_supervisor.process.output import Output
from llama_supervisor.process.threads import in_own_thread

_STOP_SECONDS = 2
_READING_SECONDS = 1
_BUSY_SHARE = 0.05  # of one core: more than answering probes takes, less than any inference
_VERBOSE_FLAGS = ("-v", "-lv", "--verbose", "--log-verbose", "--verbosity", "--log-verbosity")


class Child:
    def __init__(self, process: asyncio.subprocess.Process, output: Output) -> None:
        self.output = output
        self.pid = process.pid
        self.exit: asyncio.Future[int] = asyncio.ensure_future(process.wait())
        self._sample = (time.monotonic(), 0.0, 0, 0)
        self._reading: asyncio.Future[bool] | None = None
        self._stopped = False

    def memory(self) -> int:
        """Resident bytes, descendants included. This reads /proc, so call it in a thread."""
        total = 0
        for process in self._family():
            with suppress(psutil.Error, OSError):
                total += process.memory_info().rss
        return total

    def mapped_memory(self) -> int:
        """The part of `memory` that is files, such as weights. Only Linux tells."""
        total = 0
        for process in self._family():
            with suppress(psutil.Error, OSError):
                total += getattr(process.memory_info(), "shared", 0)
        return total

    async def was_busy(self) -> bool:
        """Whether it has computed, read from disk or grown since the last call.

        Reading /proc can block on a process that is stuck in the kernel, which is not busy.
        """
        if self._reading is None or self._reading.done():
            self._reading = in_own_thread(self._was_busy)
        done, _ = await asyncio.wait([self._reading], timeout=_READING_SECONDS)
        return any(each.result() for each in done)

    def _was_busy(self) -> bool:
        cpu, disk, mebibytes = 0.0, 0, self.memory() >> 20
        for process in self._family():
            with suppress(psutil.Error, OSError, AttributeError):  # macOS counts no I/O
                cpu += sum(process.cpu_times()[:4])
                disk += process.io_counters().read_bytes
        then, cpu_then, disk_then, mebibytes_then = self._sample
        self._sample = (time.monotonic(), cpu, disk, mebibytes)
        has_computed = cpu - cpu_then > _BUSY_SHARE * (self._sample[0] - then)
        return has_computed or disk > disk_then or mebibytes > mebibytes_then

    def kill(self) -> None:
        if not self._stopped:  # Its id may since have gone to another process.
            signal_group(self.pid, signal.SIGKILL)

    def suspend(self, suspended: bool) -> None:
        """Take it off the cores, or let it go on."""
        if not self.exit.done():
            signal_group(self.pid, signal.SIGSTOP if suspended else signal.SIGCONT)

    async def stop(self) -> None:
        """End it and its descendants, politely first, and relay the last of its output."""
        if not self.exit.done():
            signal_group(self.pid, signal.SIGTERM)
            await asyncio.wait([self.exit], timeout=_STOP_SECONDS)
        self.kill()
        self._stopped = True
        await asyncio.wait([self.exit], timeout=0.5)  # One that is stuck in the kernel stays.
        self.output.close()

    def _family(self) -> list[psutil.Process]:
        try:
            process = psutil.Process(self.pid)
            return [process, *process.children(recursive=True)]
        except (psutil.Error, OSError):  # Reading /proc takes a descriptor.
            return []


async def spawn(name: str, plan: LaunchPlan) -> Child:
    """Raises OSError if it cannot be run."""
    if plan.socket:  # The engine leaves its socket file behind.
        await in_own_thread(partial(plan.socket.unlink, missing_ok=True))
    reading, writing = os.pipe()
    try:
        process = await start_process(
            *plan.argv,
            env=dict(plan.env),
            cwd=plan.cwd,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=writing,
            stderr=writing,
        )
    except BaseException:
        os.close(reading)
        raise
    finally:
        os.close(writing)
    is_verbose = any(word in _VERBOSE_FLAGS for word in plan.argv)
    return Child(process, Output(reading, f"[{name}] ".encode(), is_verbose=is_verbose))
