"""SageMaker Runtime's errors, as boto3 expects them on the wire."""

import json

import aiohttp
from aiohttp import web

_MESSAGE_CHARACTERS = 2048


def aws_error(status: type[web.HTTPError], kind: str, message: str, **fields: object) -> Exception:
    body = json.dumps({"Message": message, **fields})
    return status(text=body, content_type="application/json", headers={"x-amzn-ErrorType": kind})


def invalid(message: str) -> Exception:
    return aws_error(web.HTTPBadRequest, "ValidationError", message)


def not_ready(name: str) -> Exception:
    message = f"{name} is still loading. Retry the request."
    return aws_error(web.HTTPTooManyRequests, "ModelNotReadyException", message)


def model_error(status: int, text: str) -> Exception:
    """`status` is the container's, or 0 if it gave no usable answer."""
    side = "client" if 400 <= status < 500 else "server"
    text = text[:_MESSAGE_CHARACTERS]
    message = f'Received {side} error ({status}) from primary with message "{text}".'
    original = {"OriginalStatusCode": status, "OriginalMessage": text}
    return aws_error(web.HTTPFailedDependency, "ModelError", message, **original)


class ContainerError(Exception):
    """The container's refusal. One may reach several callers, each as a ModelError of its own."""

    def __init__(self, status: int, text: str) -> None:
        self.status, self.text = status, text


async def check(answer: aiohttp.ClientResponse) -> None:
    if answer.status >= 300:
        async with answer:
            text = await read_at_most(answer.content, 4 * _MESSAGE_CHARACTERS)
        raise ContainerError(answer.status, text.decode(errors="replace"))


async def read_at_most(content: aiohttp.StreamReader, limit: int) -> bytes:
    """The whole body, or its start once that is longer than `limit`."""
    body = bytearray()
    while len(body) <= limit and (data := await content.readany()):
        body += data
    return bytes(body)
