"""The start as a person sees it on a terminal."""

import logging
import os
import pty
import re
import subprocess
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from llama_gateway.telemetry.terminal import TerminalHandler
from llama_supervisor.models import transfer
from tests.support.gateway import COMMAND, clean_environ, free_port, wait_for
from tests.support.real_models import embedding_model


@contextmanager
def on_terminal(*arguments, **env):
    """Yield the gateway's process, and a function that gives the lines that stay on the screen."""
    ours, theirs = pty.openpty()
    written = bytearray()

    def read():
        with suppress(OSError):
            while data := os.read(ours, 4096):
                written.extend(data)

    def screen():
        lines = written.decode(errors="replace").split("\r\n")[:-1]
        return "\n".join(re.sub(r"\x1b\[\d*[Km]", "", each.rpartition("\r")[2]) for each in lines)

    command = [COMMAND, "serve", "--host", "127.0.0.1", "--threads", "1", *map(str, arguments)]
    environ = clean_environ(TERM="xterm", **env)
    with subprocess.Popen(command, env=environ, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield process, screen
        finally:
            process.terminate()
            reader.join()
            os.close(ours)


def test_the_start_is_calm_until_the_engine_fails():
    port = free_port()
    with on_terminal(embedding_model(), "--port", port) as (process, screen):
        wait_for(lambda: "Only this machine" in screen(), "the addresses", 240)
        lines = [line for line in screen().splitlines() if line and not line.startswith("Warning")]
        assert lines[0].startswith("Ready after")
        assert [line.split()[-1] for line in (lines[1], lines[3])] == [
            f"http://127.0.0.1:{port}/v1",
            f"http://127.0.0.1:{port}/status",
        ]
        assert len(lines) == 5
        (engine,) = psutil.Process(process.pid).children()
        engine.kill()
        wait_for(lambda: re.search(r"Its last lines:(?s:.*)listening", screen()), "its lines")


@pytest.mark.parametrize(
    ("arguments", "env"), [(["--verbose"], {}), ([], {"LLAMA_GATEWAY_VERBOSE": "true"})]
)
def test_the_engine_is_heard_on_request(arguments, env):
    with on_terminal(embedding_model(), "--port", 0, *arguments, **env) as (_, screen):
        wait_for(lambda: "\n[main] " in "\n" + screen(), "the engine's lines", 240)


def test_a_download_is_a_bar_that_is_erased_when_it_is_full(monkeypatch, caplog, capsys):
    caplog.set_level(logging.DEBUG, transfer.log.name)
    monkeypatch.setattr(transfer.log, "handlers", [TerminalHandler()])
    monkeypatch.setattr(transfer, "_SECONDS_BETWEEN_FRAMES", 0)
    progress = transfer.Progress("Downloading m", 4000)
    progress.advance(1000)
    progress.advance(3000)
    _, title, bar, erased = capsys.readouterr().err.split("\x1b[K")
    assert title == "Downloading m (4.0 kB)\n"
    assert bar.startswith("━" * 5 + "·" * 15 + " 25% of 4.0 kB")
    assert bar[-1] == erased == "\r"


ESCAPES = "a\x1b[2J\x1b]0;title\x07\x9b2J\rb"


def test_a_message_cannot_command_the_terminal(capsys):
    TerminalHandler().emit(logging.makeLogRecord({"msg": ESCAPES, "levelno": logging.INFO}))
    assert capsys.readouterr().err == "\x1b[Ka [2J ]0;title  2J b\n"
