import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from llama_gateway.tools.sagemaker.local import runtime_app


@pytest.fixture
def behind_runtime(aiohttp_server):
    """Put a handler behind a local Runtime. `left` is set once the handler has been cancelled."""

    async def start(handler, **options):
        seen = SimpleNamespace(requests=[], left=asyncio.Event())

        async def invocations(request):
            seen.requests.append((request.headers, await request.read()))
            try:
                return await handler(request)
            except asyncio.CancelledError:
                seen.left.set()
                raise

        container = web.Application(client_max_size=0)
        container.router.add_post("/invocations", invocations)
        target = await aiohttp_server(container)
        runtime = await aiohttp_server(runtime_app(str(target.make_url("/")), **options))
        seen.url = str(runtime.make_url(""))
        return seen

    return start
