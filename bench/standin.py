"""An engine that answers at once, so that only the hop in front of it is measured.

It stands where llama-server would, under the gateway's supervisor and behind nginx alike. A
request's `pause` puts that many seconds between a stream's events, so that they travel one by one.
"""

import asyncio
import shlex
import sys
from itertools import pairwise
from pathlib import Path

import orjson
import uvloop
from aiohttp import web

from llama_gateway.tools.load.prompts import Body

_SLOTS = 16
_HEAD = {
    "created": 1,
    "id": "chatcmpl-" + "0" * 32,
    "model": "stand-in",
    "system_fingerprint": "b0",
}
_PAGES: dict[str, Body] = {
    "/health": {"status": "ok"},
    "/v1/models": {"object": "list", "data": [{"id": "stand-in", "object": "model"}]},
    "/props": {
        "total_slots": _SLOTS,
        "default_generation_settings": {"n_ctx": 4096, "params": {"n_predict": -1}},
        "model_alias": "stand-in",
        "modalities": {"vision": False, "audio": False},
        "build_info": "b0",
        "is_sleeping": False,
    },
}


def install(folder: Path, real_engine: str) -> Path:
    """Write an executable for LLAMA_GATEWAY_ENGINE. The real one answers --help and the like."""
    root = Path(__file__).parent.parent
    paths = ":".join(str(each) for each in (root, root / "gateway", root / "supervisor"))
    serve = shlex.join(["env", f"PYTHONPATH={paths}", sys.executable, "-m", "bench.standin"])
    path = folder / "llama-server"
    path.write_text(
        "#!/bin/sh\n"
        f'case " $* " in *" --host "*) exec {serve} "$@" ;; esac\n'
        f'exec {shlex.quote(real_engine)} "$@"\n'
    )
    path.chmod(0o755)
    return path


def _event(choices: list[Body], **more: object) -> bytes:
    record = {"choices": choices, **_HEAD, "object": "chat.completion.chunk", **more}
    return b"data: " + orjson.dumps(record) + b"\n\n"


def _choice(finish_reason: str | None = None, **part: object) -> list[Body]:
    return [{"finish_reason": finish_reason, "index": 0, **part}]


_ROLE = _event(_choice(delta={"role": "assistant", "content": None}))
_WORD = {"content": " word"}
_TOKEN = _event(_choice(delta=_WORD))


async def _chat(request: web.BaseRequest) -> web.StreamResponse:
    body = orjson.loads(await request.read())
    tokens = body["max_tokens"]
    timings = {"cache_n": 0, "prompt_n": 70, "prompt_ms": 0.01}
    timings |= {"predicted_n": tokens, "predicted_ms": 0.01}
    usage = {"completion_tokens": tokens, "prompt_tokens": 70, "total_tokens": tokens + 70}
    if not body.get("stream"):
        choices = _choice("length", message={"role": "assistant", "content": " word" * tokens})
        answer = {"choices": choices, **_HEAD, "object": "chat.completion", "usage": usage}
        return _json(answer | {"timings": timings})
    if body.get("stream_options", {}).get("include_usage"):
        last = _event(_choice("length", delta={})) + _event([], usage=usage, timings=timings)
    else:
        last = _event(_choice("length", delta={}), timings=timings)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for index in range(tokens):
        token = _TOKEN
        if body.get("timings_per_token"):
            token = _event(_choice(delta=_WORD), timings=timings | {"predicted_n": index + 1})
        await response.write(token if index else _ROLE + token)
        if pause := body.get("pause"):
            await asyncio.sleep(pause)
    await response.write_eof(last + b"data: [DONE]\n\n")
    return response


def _json(document: Body) -> web.Response:
    return web.Response(body=orjson.dumps(document), content_type="application/json")


async def handle(request: web.BaseRequest) -> web.StreamResponse:
    if request.path in ("/v1/chat/completions", "/invocations"):
        return await _chat(request)
    if request.path == "/metrics":
        return web.Response(text="llamacpp:n_decode_total 0\n")
    return _json(_PAGES[request.path]) if request.path in _PAGES else web.Response(status=404)


async def _serve(arguments: list[str]) -> None:
    flags = dict(pairwise(arguments))
    runner = web.ServerRunner(web.Server(handle, access_log=None, handler_cancellation=True))
    await runner.setup()
    if flags["--host"].endswith(".sock"):
        await web.UnixSite(runner, flags["--host"]).start()
    else:
        await web.TCPSite(runner, flags["--host"], int(flags["--port"])).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1:]))
