"""Ask through the libraries that users have, without their retries, which would hide a loss."""

import time
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import anthropic
import boto3
import openai
import orjson
from botocore.config import Config
from botocore.exceptions import ClientError

from bench.faults.answers import READERS
from bench.faults.ledger import HANG, Request
from bench.faults.questions import Api, Document

Records = Generator[Document, None, None]


class ErrorEventError(Exception):
    """An error event in a SageMaker stream, which boto3 passes on as any other part."""


class Clients:
    def __init__(self, url: str, sagemaker_url: str) -> None:
        options: Document = {"api_key": "none", "max_retries": 0, "timeout": HANG}
        self._openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self._anthropic = anthropic.Anthropic(base_url=url, **options)
        config = Config(
            read_timeout=HANG, retries={"total_max_attempts": 1}, max_pool_connections=256
        )
        self._boto3 = boto3.Session("none", "none", region_name="us-east-1").client(
            "sagemaker-runtime", endpoint_url=sagemaker_url, config=config
        )
        self._url = url

    def ask(self, request: Request) -> None:
        """Fill in the request as its answer arrives, so that other threads can watch it."""
        records = []
        source = self._through_boto3 if request.client == "boto3" else self._directly
        try:
            with closing(source(request)) as arriving:
                for record in arriving:
                    records.append(record)
                    request.events += 1
                    if request.events == request.leaves_after:
                        break
                else:
                    request.answer = READERS[request.question.api](records)
        except Exception as error:
            request.error = f"{type(error).__name__}: {error}"
            request.status, request.reason = _refusal(error)
        request.ended = time.perf_counter()

    def close(self) -> None:
        for client in (self._openai, self._anthropic, self._boto3):
            client.close()

    def _directly(self, request: Request) -> Records:
        question, headers = request.question, {"X-Request-Id": request.id}
        if request.deadline:
            headers["X-Amzn-SageMaker-Custom-Attributes"] = f"timeout={request.deadline}"
        body = question.body()
        answer: Any
        if question.api is Api.NATIVE:
            answer = self._openai.post(
                self._url + question.api,
                body=body,
                options={"headers": headers},
                cast_to=object,
                stream=question.stream,
                stream_cls=openai.Stream[object],
            )
        else:
            resources: dict[Api, Any] = {
                Api.CHAT: self._openai.chat.completions,
                Api.COMPLETIONS: self._openai.completions,
                Api.RESPONSES: self._openai.responses,
                Api.MESSAGES: self._anthropic.messages,
            }
            greedy = {"temperature": body.pop("temperature")}  # Not every client takes it by name.
            answer = resources[question.api].create(
                **body, extra_body=greedy, extra_headers=headers
            )
        if not question.stream:
            yield _plain(answer)
            return
        with answer:
            yield from map(_plain, answer)

    def _through_boto3(self, request: Request) -> Records:
        question = request.question
        call: Document = {
            "EndpointName": "faults",
            "ContentType": "application/json",
            "Body": orjson.dumps(question.body()),
            "InferenceId": request.id,
        }
        attributes = [] if question.api is Api.LMI else [f"route={question.api}"]
        attributes += [f"timeout={request.deadline}"] if request.deadline else []
        if attributes:
            call["CustomAttributes"] = ",".join(attributes)
        if not question.stream:
            yield orjson.loads(self._boto3.invoke_endpoint(**call)["Body"].read())
            return
        rest = b""
        with closing(self._boto3.invoke_endpoint_with_response_stream(**call)["Body"]) as parts:
            for part in parts:
                *lines, rest = (rest + part["PayloadPart"]["Bytes"]).split(b"\n")
                for line in lines:
                    if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                        if (record := orjson.loads(data)).get("error"):
                            raise ErrorEventError(record["error"])
                        yield record


def _plain(record: Any) -> Document:
    plain: Document = record if isinstance(record, dict) else record.to_dict(warnings=False)
    return plain


def _refusal(error: Exception) -> tuple[int | None, str | None]:
    """The status of a refusal, and the message in its body."""
    if isinstance(error, openai.APIStatusError | anthropic.APIStatusError):
        status, text = error.status_code, ""
        if status != 200:  # Anthropic's client raises an error event in this way too.
            text = error.response.text
    elif isinstance(error, ClientError):
        details: Any = error.response
        status, text = details.get("OriginalStatusCode"), details.get("OriginalMessage", "")
    else:
        return None, None
    with suppress(orjson.JSONDecodeError, KeyError, TypeError):
        return status, orjson.loads(text)["error"]["message"]
    return status, None
