"""The real engine behind a relay that dies at a chosen event, so that a test can place each seam.

Run as a script, it is the gateway's child. Each stream takes the next cut from a file: a text,
after whose event the relay and the engine are killed, or "" to kill them before any event.
`inside(text)` and `frozen_after(text)` make other kinds of cut.
"""

import asyncio
import json
import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path


def inside(text):
    """Kill them when the event has been sent up to the first byte of this text."""
    return {"inside": text}


def frozen_after(text):
    return {"frozen_after": text}


def install_cutter(folder):
    """Write the relay's executable, and return it with the file that holds its cuts."""
    from llama_supervisor.binary.find import find_engine

    real = find_engine(os.environ.get("LLAMA_GATEWAY_ENGINE"), os.environ)
    engine, cuts = folder / "llama-server", folder / "cuts"
    engine.write_text(f"""#!/bin/sh
case "$*" in
  *probe.gguf*) exec "{real}" "$@";;
  *.sock*) exec "{sys.executable}" -S "{__file__}" "{cuts}" "{real}" "$@";;
  *) exec "{real}" "$@";;
esac
""")
    engine.chmod(0o755)
    cuts.write_text("[]")
    return engine, cuts


@contextmanager
def gateway_with_cuts(folder, *arguments, env=None):
    """`gateway.cut(*texts)` sets the cuts for the next streams, one for each."""
    from tests.support.gateway import running_gateway

    engine, cuts = install_cutter(folder)
    own = {"LLAMA_GATEWAY_ENGINE": str(engine), "LLAMA_GATEWAY_MAX_RESTARTS": "100"}
    with running_gateway(*arguments, env=own | (env or {})) as gateway:
        gateway.cut = lambda *texts: cuts.write_text(json.dumps(texts))
        gateway.cuts_left = lambda: json.loads(cuts.read_text())
        yield gateway


def _apply(cut, line):
    """What is sent of this line, and the signal that follows it."""
    ((how, text),) = cut.items() if isinstance(cut, dict) else [("after", cut)]
    if (at := line.find(text.encode())) < 0:
        return line, None
    if how == "inside":
        return line[: at + 1], signal.SIGKILL
    return line + b"\n" if text else b"", signal.SIGKILL if how == "after" else signal.SIGSTOP


async def _relay(cuts, command):
    at = command.index("--host") + 1
    outer, command[at] = command[at], command[at].replace(".sock", "-real.sock")
    Path(command[at]).unlink(missing_ok=True)
    engine = await asyncio.create_subprocess_exec(*command)

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def serve(caller_reader, caller):
        with suppress(OSError):
            reader, writer = await asyncio.open_unix_connection(command[at], limit=2**24)
            upload = asyncio.create_task(copy(caller_reader, writer))
            while line := await reader.readline():
                texts = json.loads(cuts.read_text()) if line.startswith(b"data:") else []
                sent, number = _apply(texts[0], line) if texts else (line, None)
                if number:
                    cuts.write_text(json.dumps(texts[1:]))
                if number == signal.SIGSTOP:  # It may go on, so send the real blank line.
                    sent = line + await reader.readline()
                caller.write(sent)
                if number:
                    os.killpg(0, number)
            upload.cancel()
        caller.close()

    await asyncio.start_unix_server(serve, outer)
    await engine.wait()


if __name__ == "__main__":
    asyncio.run(_relay(Path(sys.argv[1]), sys.argv[2:]))
