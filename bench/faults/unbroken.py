"""Before any fault, find questions that the model gets right, and note their unbroken answers."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import orjson

from bench.faults.answers import Answer
from bench.faults.clients import Clients
from bench.faults.ledger import HANG, Fate, Request, fate
from bench.faults.questions import Api, Ending, Question, every_question
from bench.servers import Server

_CANDIDATES = (31, 41, 51, 61, 21, 71)
# Each right token must lead the next best by this much in log probability. A seam or another
# batch moves those by far less, so a miscount during the faults is not the model's.
_LEAD = 1.0
_CALLERS = 8


@dataclass(frozen=True)
class Unbroken:
    answers: dict[Question, Answer]
    rate: float  # The requests that were answered each second, with the engine kept busy.


def clients_of(api: Api) -> list[str]:
    direct = {Api.LMI: [], Api.MESSAGES: ["anthropic"]}.get(api, ["openai"])
    return [*direct, "boto3"]


def _is_sure(server: Server, question: Question) -> bool:
    is_chat = question.api is Api.CHAT
    odds = {"logprobs": True, "top_logprobs": 2} if is_chat else {"n_probs": 2}
    status, body = server.call(question.api, question.body() | odds, HANG)
    if status != 200:
        raise SystemExit(f"Before any fault, {question} got {status}: {body!r}")
    answer = orjson.loads(body)
    if is_chat:
        choice = answer["choices"][0]
        text, steps = choice["message"]["content"], choice["logprobs"]["content"]
    else:
        text, steps = answer["content"], answer["completion_probabilities"]
    pairs = (step["top_logprobs"] for step in steps)
    leads = (best["logprob"] - second["logprob"] for best, second in pairs)
    return bool(text == question.text and min(leads) >= _LEAD)


def _first_number(server: Server, ending: Ending, skip: int) -> int:
    """The other APIs give the engine the same prompt as one of these two."""
    apis = [Api.CHAT] if ending is Ending.OWN else [Api.CHAT, Api.NATIVE]
    for first in _CANDIDATES[skip:] + _CANDIDATES[:skip]:
        if all(_is_sure(server, Question(api, first, ending, stream=False)) for api in apis):
            return first
    raise SystemExit(f"The model is sure of no count that ends at {ending}.")


def learn(server: Server, clients: Clients, apis: list[Api]) -> Unbroken:
    def ask(index: int, question: Question) -> Answer:
        ways = clients_of(question.api)
        request = Request(f"unbroken-{index}", ways[index // 2 % len(ways)], question)
        clients.ask(request)
        if request.answer is None or fate(request) is not Fate.RIGHT:
            raise SystemExit(f"Before any fault: {fate(request)}. {request}")
        return request.answer

    with ThreadPoolExecutor(_CALLERS) as pool:
        numbers = pool.map(_first_number, itertools.repeat(server), Ending, itertools.count())
        questions = every_question(apis, dict(zip(Ending, numbers, strict=True)))
        began = time.perf_counter()
        answers = dict(zip(questions, pool.map(ask, itertools.count(), questions), strict=True))
    return Unbroken(answers, len(answers) / (time.perf_counter() - began))
