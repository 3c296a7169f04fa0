"""Calls to SageMaker Runtime, real or local, through boto3."""

from collections.abc import Iterator
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from llama_gateway.tools.sagemaker.stream import StreamError
from llama_supervisor.errors import StartupError

if TYPE_CHECKING:
    from mypy_boto3_sagemaker_runtime import SageMakerRuntimeClient

# This is above SageMaker's limit for a stream, so that SageMaker's own error arrives first.
_READ_TIMEOUT = 500


def runtime_client(
    endpoint_url: str | None = None, region: str | None = None, connections: int = 10
) -> "SageMakerRuntimeClient":
    """A client that never retries. At a loopback URL it needs no AWS account."""
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        raise StartupError(
            "This command needs boto3, from the `aws` extra. In the clone of llama-gateway, "
            "run: pip install '.[aws]'"
        ) from None
    if endpoint_url and _is_loopback(endpoint_url):
        session = boto3.Session("local", "local", region_name=region or "us-east-1")
    else:
        session = boto3.Session(region_name=region)
    config = Config(
        read_timeout=_READ_TIMEOUT,
        retries={"total_max_attempts": 1},
        max_pool_connections=connections,
    )
    return session.client("sagemaker-runtime", endpoint_url=endpoint_url, config=config)


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def stream_parts(
    client: "SageMakerRuntimeClient", endpoint: str, body: bytes, **options: Any
) -> Iterator[bytes]:
    """The payload parts of one call. It blocks, and closing the iterator hangs up.

    A refusal raises botocore's ClientError. A failure after the first byte raises StreamError.
    """
    from botocore.exceptions import EventStreamError
    from urllib3.exceptions import HTTPError

    events = client.invoke_endpoint_with_response_stream(
        EndpointName=endpoint, Body=body, **{"ContentType": "application/json", **options}
    )["Body"]
    try:
        for event in events:
            if part := event.get("PayloadPart"):
                yield part["Bytes"]
    except (EventStreamError, HTTPError) as error:
        raise StreamError(str(error)) from error
    finally:
        events.close()
