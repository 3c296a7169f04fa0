"""A llama-server that misbehaves on cue, for faults and timing. Run as a script, it is the child.

A chat request's `fake` member holds its cues:
  name    what the journal calls it
  gate    wait for this file to exist before the token numbered `at` (default 0)
  fault   do this before the token numbered `at`: crash, cut, hang, spin, overflow or drop
  times   only the first so many tries meet the fault
  tokens  how many tokens to send, each of `size` bytes
  comment send a keep-alive comment first
"""

import asyncio
import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def gateway_on_fake(folder, *arguments, env=None, **options):
    """A real gateway whose engine is this fake. `gateway.journal()` lists what it was sent."""
    from llama_supervisor.binary.find import find_engine
    from tests.support.gateway import running_gateway
    from tests.support.real_models import chat_model

    real = find_engine(os.environ.get("LLAMA_GATEWAY_ENGINE"), os.environ)
    engine, journal = folder / "llama-server", folder / "journal"
    engine.write_text(
        f'#!/bin/sh\ncase "$*" in *main.sock*) exec "{sys.executable}" "{__file__}" "$@";; '
        f'--help) exec "{real}" "$@";; esac\n'
    )
    engine.chmod(0o755)
    journal.touch()
    own = {"LLAMA_GATEWAY_ENGINE": str(engine), "FAKE_FOLDER": str(folder)}
    arguments = (chat_model(), "--parallel", 2, *arguments)
    with running_gateway(*arguments, env=own | (env or {}), **options) as gateway:
        gateway.journal = lambda: [json.loads(line) for line in journal.read_text().splitlines()]
        gateway.seen = lambda name: [each for each in gateway.journal() if each["name"] == name]
        yield gateway


def chat(name, stream=False, **cues):
    messages = [{"role": "user", "content": f"the secret of {name}"}]
    return {"messages": messages, "stream": stream, "fake": {"name": name, **cues}}


def _serve():
    from aiohttp import web

    folder = Path(os.environ["FAKE_FOLDER"])

    def note(request, name):
        """Returns how many times this name has now been seen."""
        entry = {"name": name, "target": request.raw_path, "headers": dict(request.headers)}
        with (folder / "journal").open("a+") as journal:
            print(json.dumps(entry), file=journal)
            journal.seek(0)
            return sum(json.loads(line)["name"] == name for line in journal)

    def event(record):
        return b"data: %b\n\n" % json.dumps(record, separators=(",", ":")).encode()

    def chunk(number, delta, reason=None, **more):
        timings = {"cache_n": 0, "prompt_n": 5, "predicted_n": number, "predicted_ms": 1}
        choice = {"finish_reason": reason, "index": 0, "delta": delta}
        return event({"choices": [choice], "timings": timings, **more})

    async def generate(request):
        cues = (await request.json())["fake"]
        tries = note(request, cues["name"])
        fault = cues.get("fault") if tries <= cues.get("times", tries) else None
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if cues.get("comment"):
            await response.write(b":\n\n")
        count = cues.get("tokens", 3)
        for number in range(count):
            if number == cues.get("at", 0):
                while "gate" in cues and not Path(cues["gate"]).exists():
                    await asyncio.sleep(0.01)
                if fault == "cut":
                    await response.write(b'data: {"choices":[{"fini')
                if fault in ("crash", "cut"):
                    os._exit(70)
                if fault == "hang":
                    await asyncio.Event().wait()
                while fault == "spin":
                    pass
                if fault == "drop":
                    request.transport.close()
                    return response
                if fault == "overflow":
                    error = {"code": 500, "message": "Context size has been exceeded."}
                    await response.write(event({"error": error}))
                    return response
            await response.write(chunk(number + 1, {"content": "x" * cues.get("size", 1)}))
        usage = {"prompt_tokens": 5, "completion_tokens": count}
        await response.write(chunk(count, {}, "stop", usage=usage) + b"data: [DONE]\n\n")
        return response

    async def handle(request):
        if request.path in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
            return await generate(request)
        if request.path == "/health":
            return web.Response(status=503 if (folder / "loading").exists() else 200)
        if request.path == "/props":
            slots = int(sys.argv[sys.argv.index("--parallel") + 1])
            return web.json_response({"total_slots": slots, "model_alias": "fake"})
        if request.path in ("/metrics", "/slots", "/v1/models"):
            return web.Response(status=501)
        note(request, request.path)
        if request.path == "/lora-adapters" or (folder / "cursed").exists():
            os._exit(70)
        headers = [("Set-Cookie", "a=1"), ("set-cookie", "b=2"), ("Keep-Alive", "timeout=5")]
        return web.Response(body=await request.read(), headers=headers, status=207)

    async def main():
        if (folder / "broken").exists():
            sys.exit((folder / "broken").read_text())
        server = web.Server(handle, handler_cancellation=True, access_log=None)
        path = sys.argv[sys.argv.index("--host") + 1]
        await asyncio.get_running_loop().create_unix_server(server, path)
        await asyncio.Event().wait()

    asyncio.run(main())


if __name__ == "__main__":
    _serve()
