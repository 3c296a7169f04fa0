"""Send requests through SageMaker Runtime with boto3, one thread for each."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import orjson
from botocore.exceptions import BotoCoreError, ClientError

from llama_gateway.tools.load.prompts import Body
from llama_gateway.tools.load.result import DROPPED, GAVE_UP, Result, StreamReader
from llama_gateway.tools.sagemaker.client import runtime_client, stream_parts
from llama_gateway.tools.sagemaker.stream import StreamError

_THREADS = 1024  # started only as needed; fewer would be a hidden queue in an open loop


class Endpoint:
    def __init__(self, name: str, endpoint_url: str | None, region: str | None) -> None:
        self._name = name
        self._client = runtime_client(endpoint_url, region, connections=_THREADS)
        self._threads = ThreadPoolExecutor(_THREADS)

    async def send(self, body: Body, patience: float) -> Result:
        """A blocked boto3 call cannot be interrupted, so a caller gives up at the next part."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._call, body, Result(), patience)

    def _call(self, body: Body, result: Result, patience: float) -> Result:
        try:
            if body.get("stream"):
                self._stream(orjson.dumps(body), result, patience)
            else:
                answer = self._client.invoke_endpoint(
                    EndpointName=self._name, ContentType="application/json", Body=orjson.dumps(body)
                )
                result.status = 200
                result.read_whole(answer["Body"].read())
        except StreamError:
            result.fail(DROPPED)
        except ClientError as error:
            status = dict(error.response).get("OriginalStatusCode")
            result.fail(f"HTTP {status}" if status else error.response["Error"]["Code"])
            result.message = error.response["Error"].get("Message", "")
        except BotoCoreError as error:
            result.fail(type(error).__name__)
            result.message = str(error)
        if result.end().seconds > patience:
            result.fail(GAVE_UP)
        return result

    def _stream(self, body: bytes, result: Result, patience: float) -> None:
        reader = StreamReader(result)
        for part in stream_parts(self._client, self._name, body):
            result.status = 200
            reader.feed(part)
            if time.perf_counter() - result.started > patience:
                return  # which drops the generator, and so hangs up
        reader.finish()
