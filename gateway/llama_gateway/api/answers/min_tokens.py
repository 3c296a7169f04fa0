"""Hold a finished answer against `min_tokens`, which the engine cannot enforce as it writes."""

from llama_gateway.api.answers.observers import Observer, Output, records_of, unchanged
from llama_gateway.errors import GatewayError
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.usage import count

_REMEDY = "The engine can hold only an exact length. Set it to 'max_tokens', or lower it."


def length_check(request: Document) -> Observer | None:
    name = "min_tokens" if count(request, "min_tokens") else "min_new_tokens"
    if not (least := count(request, name)) or request.get("ignore_eos"):
        return None
    stopped = False  # In a stream, the counts may come one event after the finish reason.

    async def observe(output: Output) -> Output:
        nonlocal stopped
        for record in await records_of(output):
            stopped |= any(map(_has_stopped, record.get("choices", [record])))
            if stopped and (written := count(record.get("timings"), "predicted_n")):
                stopped = False
                if written <= least:  # The count includes the token that ended the answer.
                    message = f"The answer is shorter than '{name}'. {_REMEDY}"
                    raise GatewayError(400, "unsupported_value", message, param=name)
        return output

    return Observer(observe, unchanged)


def _has_stopped(part: Document) -> bool:
    return part.get("finish_reason") == "stop" or part.get("stop_type") in ("eos", "word")
