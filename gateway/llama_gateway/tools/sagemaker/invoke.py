"""`sagemaker invoke`: one call, with its tokens printed as they arrive."""

import argparse
import mimetypes
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import orjson

from llama_gateway.tools.sagemaker.client import runtime_client, stream_parts
from llama_gateway.tools.sagemaker.stream import StreamError, read_records, text_of
from llama_supervisor.errors import StartupError


def invoke(options: argparse.Namespace) -> int:
    body = _body(options)
    guessed_type = mimetypes.guess_type(options.body or "")[0]
    if (options.body or "").endswith(".jsonl"):
        guessed_type = "application/jsonlines"
    optional = {
        "ContentType": options.content_type or guessed_type or "application/json",
        "CustomAttributes": options.route and f"route={options.route}",
        "InferenceComponentName": options.inference_component,
        "TargetModel": options.target_model,
        "SessionId": options.session_id and options.session_id.partition(";")[0],
    }
    call = {name: value for name, value in optional.items() if value}
    try:
        client = runtime_client(options.endpoint_url, options.region)
        is_streamed = _wants_stream(body)
        if is_streamed and not options.target_model:
            _print_tokens(stream_parts(client, options.endpoint, body, **call))
            return 0
        answer = client.invoke_endpoint(EndpointName=options.endpoint, Body=body, **call)
        if is_streamed:  # A multi-model endpoint delivers all the events at once.
            _print_tokens([answer["Body"].read()])
        else:
            sys.stdout.buffer.write(answer["Body"].read())
    except (StartupError, BrokenPipeError):
        raise
    except Exception as error:
        raise StartupError(_explain(error)) from None
    return 0


def _body(options: argparse.Namespace) -> bytes:
    if options.body is None:
        prompt = options.prompt.encode(errors="replace").decode()
        chat = {"messages": [{"role": "user", "content": prompt}], "stream": True}
        limit = {"max_tokens": options.max_tokens} if options.max_tokens else {}
        return orjson.dumps(chat | limit)
    try:
        return sys.stdin.buffer.read() if options.body == "-" else Path(options.body).read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read --body {options.body}: {error.strerror}.") from None


def _wants_stream(body: bytes) -> bool:
    with suppress(orjson.JSONDecodeError, AttributeError):
        return orjson.loads(body).get("stream") is True
    return False


def _print_tokens(parts: Iterable[bytes]) -> None:
    printed = False
    try:
        for text in filter(None, map(text_of, read_records(parts))):
            print(text, end="", flush=True)
            printed = True
    finally:
        if printed:
            print()


def _explain(error: Exception) -> str:
    """The message for a failed call. An error that no call should raise is raised again."""
    from botocore import exceptions

    match error:
        case exceptions.NoRegionError():
            return "No AWS region is set. Pass --region, or --endpoint-url for `sagemaker local`."
        case exceptions.NoCredentialsError():
            return "No AWS credentials were found. Run `aws configure`, or set AWS_PROFILE."
        case exceptions.ClientError() if status := error.response.get("OriginalStatusCode"):
            text = str(error.response.get("OriginalMessage", ""))
            with suppress(orjson.JSONDecodeError, KeyError, TypeError):
                text = orjson.loads(text)["error"]["message"]
            return f"The container answered {status}: {text}"
        case StreamError():
            return f"The answer is incomplete: {error}"
        case exceptions.ClientError() | exceptions.BotoCoreError():
            return str(error)
    raise error
