"""A read that never returns holds up neither the event loop nor the exit."""

import asyncio
import subprocess
import sys
from threading import Event

from llama_supervisor.launch import LaunchPlan
from llama_supervisor.process import child, lifetime


async def test_a_process_whose_counts_cannot_be_read_is_not_busy(monkeypatch):
    stuck, readings = Event(), []
    monkeypatch.setattr(child, "_READING_SECONDS", 0.01)
    monkeypatch.setattr(child.Child, "_was_busy", lambda self: readings.append(1) or stuck.wait())
    plan = LaunchPlan(("sleep", "60"), {"PATH": "/bin:/usr/bin"}, "http://127.0.0.1:1")
    running = await child.spawn("main", plan)
    assert [await running.was_busy() for _ in range(3)] == [False] * 3
    stuck.set()
    await running.stop()
    assert len(readings) <= 1


async def test_the_loop_runs_while_a_program_is_slow_to_read(monkeypatch):
    asked, answered = Event(), Event()
    monkeypatch.setattr(lifetime.shutil, "which", lambda *_, **__: asked.set() or answered.wait(30))
    starting = asyncio.create_task(lifetime.start_process("true"))
    await asyncio.to_thread(asked.wait, 30)
    assert not starting.done()
    starting.cancel()
    answered.set()


def test_reads_that_hang_use_up_no_pool_and_do_not_delay_the_exit():
    script = """
import asyncio, threading
from llama_supervisor.process.threads import in_own_thread
async def main():
    for _ in range(50):
        in_own_thread(threading.Event().wait)
    print(await in_own_thread(abs, -7))
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"7\n"
