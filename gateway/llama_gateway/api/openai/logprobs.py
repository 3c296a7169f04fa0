"""Mend an answer that has log probabilities.

The engine gives a completion's in chat's form, which SDKs do not read there, so OpenAI's four
lists are added beside it. And where the answer has several choices, it counts only the first.
"""

from collections import Counter
from itertools import accumulate

import orjson

from llama_gateway.api.answers.observers import Observer, Output
from llama_gateway.api.job import Job
from llama_gateway.api.tokens import Tokenizer
from llama_gateway.api.workers import offload
from llama_gateway.routes import Api
from llama_gateway.wire import sse
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.types import Reply
from llama_gateway.wire.usage import Usage


def mender(job: Job, request: Document) -> Observer:
    offsets: Counter[int] = Counter()  # How many characters each choice has so far.
    has_lists = job.route.api is Api.COMPLETION

    async def observe(output: Output) -> Output:
        if isinstance(output, Reply):
            if output.status == 200:
                answer = await offload(len(output.body), _whole, output.body, has_lists)
                if len(answer["choices"]) > 1:
                    await _count_other_choices(job, request, answer)
                output.body = await offload(len(output.body), orjson.dumps, answer)
            return output
        if not has_lists:
            return output
        records = [_add_lists(each, offsets) for each in output.records]
        end = sse.DONE if output.endswith(sse.DONE) else b""
        return sse.EventBatch.of(records, end) if records else output

    return Observer(observe)


def _whole(body: bytes, has_lists: bool) -> Document:
    answer: Document = orjson.loads(body)
    return _add_lists(answer, Counter()) if has_lists else answer


async def _count_other_choices(job: Job, request: Document, answer: Document) -> None:
    """A choice has one probability for each of its tokens."""
    others, prompts, tokenizer = Usage(), request.get("prompt"), Tokenizer(job)
    for choice in answer["choices"][1:]:
        others.generated += len((choice.get("logprobs") or {}).get("content") or ())
    if isinstance(prompts, list) and int not in map(type, prompts):
        for each in prompts[1:]:
            is_text = isinstance(each, str)
            others.prompt += len(await tokenizer.encode(each, special=True) if is_text else each)
    job.request.used(others, None)
    answer["usage"]["prompt_tokens"] += others.prompt
    answer["usage"]["completion_tokens"] += others.generated
    answer["usage"]["total_tokens"] += others.prompt + others.generated


def _add_lists(answer: Document, offsets: Counter[int]) -> Document:
    for choice in answer.get("choices", ()):
        steps = (choice.get("logprobs") or {}).get("content")
        if not steps or "logprob" not in steps[0]:  # `post_sampling_probs` gives another form.
            continue
        tokens, index = [step["token"] for step in steps], choice["index"]
        *starts, offsets[index] = accumulate(map(len, tokens), initial=offsets[index])
        choice["logprobs"] |= {
            "tokens": tokens,
            "token_logprobs": [step["logprob"] for step in steps],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in step["top_logprobs"]} for step in steps
            ],
            "text_offset": starts,
        }
    return answer
