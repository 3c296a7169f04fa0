"""Read what a caller received, in each API, into one form."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.faults.questions import Api, Document


@dataclass(frozen=True)
class Answer:
    """All but `text` list every value that was seen, so that a repeated event shows."""

    text: str
    finishes: tuple[str, ...]
    usages: tuple[tuple[int | None, int], ...]  # The tokens of the prompt and of the answer.
    ids: int = 0
    openings: int = 0  # The events that begin an answer, such as the one with the role.


def _openai(records: list[Document]) -> Answer:
    choices = [choice for record in records for choice in record["choices"]]
    messages = [each.get("delta") or each.get("message") or each for each in choices]
    usages = [record["usage"] for record in records if record.get("usage")]
    return Answer(
        "".join(each.get("content") or each.get("text") or "" for each in messages),
        tuple(each["finish_reason"] for each in choices if each["finish_reason"]),
        tuple((each["prompt_tokens"], each["completion_tokens"]) for each in usages),
        len({record["id"] for record in records}),
        sum("role" in each for each in messages),
    )


def _native(records: list[Document]) -> Answer:
    last = [record for record in records if record["stop"]]
    return Answer(
        "".join(record["content"] for record in records),
        tuple(each["stop_type"] for each in last),
        tuple((each["tokens_evaluated"], each["tokens_predicted"]) for each in last),
    )


def _responses(records: list[Document]) -> Answer:
    whole = [record for record in records if record.get("object") == "response"]
    states = whole or [record["response"] for record in records if "response" in record]
    last = [each for each in states if each["status"] != "in_progress"]
    pieces = [part["text"] for each in whole for item in each["output"] for part in item["content"]]
    pieces += [record["delta"] for record in records if "delta" in record]
    return Answer(
        "".join(pieces),
        tuple(each["status"] for each in last),
        tuple((each["usage"]["input_tokens"], each["usage"]["output_tokens"]) for each in last),
        len({each["id"] for each in states}),
        len(whole) + sum(record.get("type") == "response.created" for record in records),
    )


def _messages(records: list[Document]) -> Answer:
    flat = [record | record.get("message", {}) | record.get("delta", {}) for record in records]
    last = [each for each in flat if each.get("stop_reason")]
    openings = [each for each in flat if "role" in each]
    return Answer(
        "".join(part.get("text", "") for each in flat for part in each.get("content", [each])),
        tuple(each["stop_reason"] for each in last),
        tuple(
            (usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"])
            for usage in (each["usage"] for each in last)
        ),
        len({each["id"] for each in openings}),
        len(openings),
    )


def _lmi(records: list[Document]) -> Answer:
    details = [record["details"] for record in records if "details" in record]
    return Answer(
        "".join(
            each["token"]["text"] if "token" in each else each["generated_text"] for each in records
        ),
        tuple(each["finish_reason"] for each in details),
        tuple((None, each["generated_tokens"]) for each in details),
    )


READERS: dict[Api, Callable[[list[Document]], Answer]] = {
    Api.CHAT: _openai,
    Api.COMPLETIONS: _openai,
    Api.NATIVE: _native,
    Api.RESPONSES: _responses,
    Api.MESSAGES: _messages,
    Api.LMI: _lmi,
}
