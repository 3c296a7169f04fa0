"""A child's lines reach the log whole, together, and without holding the child up."""

import asyncio
import os
import sys

import psutil
import pytest

from llama_supervisor.launch import LaunchPlan
from llama_supervisor.process import output
from llama_supervisor.process.child import spawn
from llama_supervisor.process.output import Output


def plan(*argv):
    return LaunchPlan(argv, os.environ, "http://127.0.0.1:1")


async def run(*argv):
    child = await spawn("a", plan(*argv))
    await child.exit
    await child.stop()
    return child.output.last_lines


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.fixture
async def pipe():
    reading, writing = os.pipe()
    lines = Output(reading, b"", is_verbose=False)
    with os.fdopen(writing, "wb", buffering=0) as child:
        yield child, lines
        lines.close()


async def test_a_line_keeps_only_its_colours(capsys):
    last_lines = await run("printf", "%s", "\x1b[31ma\x1b[2J\x1b]0;title\x07[0m\x9b2J\rb\x1b[0m")
    shown = "\x1b[31ma [2J ]0;title [0m 2J b\x1b[0m"
    assert (last_lines.strip(), capsys.readouterr().err) == (shown, f"[a] {shown}\n")


async def test_lines_wait_for_the_pause_but_the_last_ones_do_not(pipe, monkeypatch, capsys):
    monkeypatch.setattr(output, "_GATHER_SECONDS", 3600)
    child, lines = pipe
    child.write(b"one\ntw")
    await until(lambda: lines.last_lines)
    child.write(b"o\nout of memory")
    for _ in range(10):
        await asyncio.sleep(0)
    assert capsys.readouterr().err == "one\n"
    lines.close()
    assert capsys.readouterr().err == "two\nout of memory\n"


async def test_reading_goes_on_after_the_pause(pipe):
    child, lines = pipe
    for word in ("one", "two", "three"):
        child.write(f"{word}\n".encode())
        await until(lambda word=word: word in lines.last_lines)


async def test_a_flood_is_read_without_a_pause(monkeypatch, capsys):
    monkeypatch.setattr(output, "_GATHER_SECONDS", 3600)
    monkeypatch.setattr(output, "_FLOOD_SECONDS", 3600)
    program = "import os\nfor n in [48] + [1] * 752: os.write(1, (b'x' * 1023 + b'\\n') * n)"
    async with asyncio.timeout(30):
        await run(sys.executable, "-c", program)
    assert capsys.readouterr().err.count("x" * 1023 + "\n") == 800


async def test_no_descriptor_is_left_by_a_child_or_by_a_failed_start():
    await run("true")
    before = psutil.Process().num_fds()
    await run("echo", "hi")
    with pytest.raises(FileNotFoundError):
        await spawn("a", plan("/no/such/program"))
    assert psutil.Process().num_fds() <= before
