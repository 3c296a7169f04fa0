"""/v1/models, with every model in it."""

from typing import Any

import orjson

from llama_gateway.api.job import Job
from llama_gateway.api.spec import PLAIN
from llama_gateway.errors import GatewayError
from llama_gateway.routes import passthrough
from llama_gateway.serving.types import Reply, json_reply, read_whole


async def list_models(job: Job) -> Reply:
    """The default model is asked each time, because it decides whether the list needs a key."""
    default = job.registry.default
    reply = json_reply(b'{"object":"list","data":[]}')
    if default:
        target = job.target(default, passthrough("/v1/models", "GET"), PLAIN)
        reply = await read_whole(job.open(target, b"", content_type=None))
    others = [model for model in job.registry.serving if model is not default]
    if reply.status == 200 and others:
        listing = orjson.loads(reply.body)
        for model in others:
            engine = model.replica.engine
            own = engine.listing if engine else {"data": [_entry(model.name)]}
            for name in ("data", "models"):
                listing[name] = listing.get(name, []) + own.get(name, [])
        reply.body = orjson.dumps(listing)
    return reply


async def retrieve_model(job: Job, name: str) -> Reply:
    reply = await list_models(job)
    if reply.status != 200:
        return reply
    entries = orjson.loads(reply.body)["data"]
    for entry in entries:
        # An id may be a file's path, whose leading slash the URL has lost.
        if name in (entry["id"].lstrip("/"), *entry.get("aliases", ())):
            return Reply(200, reply.headers, orjson.dumps(entry))
    known = ", ".join(entry["id"] for entry in entries)
    message = f"There is no model {name[:200]!r}. This server has: {known}."
    raise GatewayError(404, "model_not_found", message, param="model")


def _entry(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "llama-gateway"}
