"""Handlers that stand in for a container's /invocations."""

import asyncio

from aiohttp import web


def answering(body=b"{}", **options):
    async def handler(request):
        return web.Response(body=body, **options)

    return handler


def streaming(*chunks, then=None):
    async def handler(request):
        headers = {"Content-Type": "text/event-stream", "X-Amzn-SageMaker-Custom-Attributes": "a=b"}
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
        if then:
            await then(request)
        return response

    return handler


async def hang(request):
    await asyncio.Event().wait()


async def drop(request):
    request.transport.close()
    await hang(request)
