"""Workloads that keep the real engine busy."""

import asyncio
from functools import partial

from bench.compare.columns import PATIENCE
from bench.compare.trial import Steps, Trial
from llama_gateway.tools.load.client import closed_loop, evenly, open_loop
from llama_gateway.tools.load.prompts import Body, chat, question, user, words
from llama_gateway.tools.load.result import Result
from llama_gateway.tools.load.stats import Summary, latencies, summarize


async def _closed(trial: Trial, bodies: list[Body], callers: int) -> Summary:
    return summarize(trial.tally(await closed_loop(trial.client.send, bodies, callers)))


async def shared_prompt(trial: Trial) -> Steps:
    system = {"role": "system", "content": words(trial.rng, trial.sized(1200))}
    bodies = [chat([system, user(words(trial.rng, 12))], trial.sized(48)) for _ in range(16)]
    yield {"tokens/s": (await _closed(trial, bodies, 16)).tokens_per_second}


async def long_prompt(trial: Trial) -> Steps:
    """A prompt of 1,500 tokens arrives at an idle engine, and then among three streams."""

    async def prefill() -> float:
        body = question(trial.rng, trial.sized(1470), 1)  # The template adds 30 tokens.
        [result] = trial.tally([await trial.client.send(body)])
        return (result.prompt_tokens - result.cached_tokens) / result.seconds

    for _ in range(trial.sized(3)):
        yield {"lone prefill tokens/s": await prefill()}
        streams = [Result() for _ in range(3)]
        bodies = [question(trial.rng, 20, 48, stream=True) for _ in streams]
        sent = (trial.client.send(b, result=r) for b, r in zip(bodies, streams, strict=True))
        streaming = asyncio.gather(*sent)
        while not streaming.done() and min(len(each.token_times) for each in streams) < 4:
            await asyncio.sleep(0.01)
        speed = await prefill()
        gaps = latencies(trial.tally(await streaming)).get("between tokens", [0])
        yield {"pause ms": max(gaps), "prefill tokens/s": speed}


async def distinct_prompts(trial: Trial) -> Steps:
    """Long prompts that share nothing, on which looking for shared prefixes can only lose."""
    for _ in range(trial.sized(6)):
        bodies = [question(trial.rng, trial.sized(600), 8) for _ in range(4)]
        yield {"answers/s": (await _closed(trial, bodies, 4)).answers_per_second}


async def sixteen_callers(trial: Trial) -> Steps:
    bodies = [question(trial.rng, 40, 64) for _ in range(trial.sized(32))]
    yield {"tokens/s": (await _closed(trial, bodies, 16)).tokens_per_second}


async def shared_documents(trial: Trial) -> Steps:
    documents = [words(trial.rng, 700) for _ in range(4)]
    bodies = [
        chat([user(f"{documents[index % 4]}\n\nWhat about {words(trial.rng, 3)}?")], 8)
        for index in range(trial.sized(32))
    ]
    trial.rng.shuffle(bodies)
    yield {"answers/s": (await _closed(trial, bodies, 16)).answers_per_second}


async def overload(trial: Trial, length: int = 80) -> Steps:
    arrivals = evenly(trial.overload_rate, 30 * trial.scale)
    bodies = [question(trial.rng, length, 32) for _ in arrivals]
    results = await open_loop(partial(trial.client.send, patience=PATIENCE), bodies, arrivals)
    yield {"answers in time": summarize(trial.tally(results), PATIENCE).in_time}


async def one_cpu(trial: Trial) -> Steps:
    for _ in range(trial.sized(24)):
        summary = await _closed(trial, [question(trial.rng, 40, 32)], 1)
        yield {"answers/s": summary.answers_per_second}


async def few_callers(trial: Trial) -> Steps:
    for _ in range(trial.sized(3)):
        bodies = [question(trial.rng, 40, 64, stream=True) for _ in range(4)]
        summary = await _closed(trial, bodies, 4)
        yield {"tokens/s": summary.tokens_per_second}


async def mixed_lengths(trial: Trial) -> Steps:
    """Any four of these fit the baseline's shared 4,096 tokens, so it fails none."""
    lengths = [10, 20, 40, 40, 80, 160, 320, 640] * 2
    answers = [8, 16, 32, 128] * 4
    trial.rng.shuffle(lengths)
    trial.rng.shuffle(answers)
    bodies = [
        question(trial.rng, length, tokens, stream=index % 2 == 0)
        for index, (length, tokens) in enumerate(zip(lengths, answers, strict=True))
    ]
    yield {"tokens/s": (await _closed(trial, bodies[: trial.sized(16)], 8)).tokens_per_second}


async def multi_turn(trial: Trial) -> Steps:
    system = {"role": "system", "content": words(trial.rng, 60)}

    async def converse(turns: list[str]) -> list[Result]:
        messages, results = [system], []
        for turn in turns:
            messages.append(user(turn))
            results.append(await trial.client.send(chat(messages, 24, stream=True)))
            messages.append({"role": "assistant", "content": results[-1].text})
        return results

    chats = [[words(trial.rng, 30) for _ in range(trial.sized(4))] for _ in range(6)]
    results = [each for done in await asyncio.gather(*map(converse, chats)) for each in done]
    yield {"tokens/s": summarize(trial.tally(results)).tokens_per_second}


async def embeddings(trial: Trial) -> Steps:
    for _ in range(trial.sized(4)):
        bodies = [{"input": words(trial.rng, 12)} for _ in range(192)]
        yield {"answers/s": (await _closed(trial, bodies, 32)).answers_per_second}


async def no_max_tokens(trial: Trial) -> Steps:
    """The model goes on counting until a stop word: equal work, whose length no server can see."""

    def counting() -> Body:
        messages = [
            user(f"{words(trial.rng, 60)}\n\nCount from 1 to 100."),
            {"role": "assistant", "content": "1, 2, 3, 4, 5, 6, 7, 8,"},
        ]
        return {"messages": messages, "stop": ["20", "\n"], "temperature": 0}

    for _ in range(trial.sized(3)):
        summary = await _closed(trial, [counting() for _ in range(8)], 8)
        yield {"tokens/s": summary.tokens_per_second}
