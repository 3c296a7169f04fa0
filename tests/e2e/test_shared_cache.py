"""Saved prompts and streams where the real engine's slots share a small cache."""

import asyncio
import os
from unittest.mock import Mock

import pytest

from llama_gateway.config.settings import Settings
from llama_gateway.config.specs import ModelSpec
from llama_gateway.http.respond import Responder
from tests.support.random_models import sliding_window_model
from tests.support.registry import declare, empty_gateway, until

ONLY_CATS = {"logit_bias": [[" cat", 100]], "temperature": 0}  # Random tokens may not be UTF-8.
SHARED = 256  # The tokens of each shared prefix.


@pytest.fixture
async def gateway(request):
    size = getattr(request, "param", ("-c", "1024"))
    no_window = ("--override-kv", "gemma3.attention.sliding_window=int:0")
    flags = (*no_window, *size, "-np", "4", "--kv-unified", "-t", "1")
    spec = ModelSpec("main", is_default=True, arguments=(str(sliding_window_model()), *flags))
    settings = Settings(engine=os.environ.get("LLAMA_GATEWAY_ENGINE"))
    async with empty_gateway(settings) as (registry, client):
        await declare(registry, spec)
        # This model is so quick that a slow disk could make a copy dearer than its prefill.
        registry.default.prompts._copier.costs.prefill.add = lambda *_: None
        yield registry, client


async def prefilled(client, *prompts, **more):
    """Send the prompts together, and return the tokens that the engine computed for each."""

    async def ask(prompt):
        body = {"prompt": prompt, "max_tokens": 2} | ONLY_CATS | more
        answer = await (await client.post("/v1/completions", json=body)).json()
        return answer["timings"]["prompt_n"]

    return await asyncio.gather(*map(ask, prompts))


def questions(word, count=2):
    return [f"{f' {word}' * SHARED} {number}" for number in range(count)]


async def test_several_prefixes_are_each_computed_once_and_evicted_by_use(gateway):
    registry, client = gateway
    counts = await prefilled(client, *questions("river"), *questions("house"))
    assert 2 * SHARED < sum(counts) < 2 * SHARED + 20
    registry.store.room = room = registry.store.size * 5 // 4
    assert sum(await prefilled(client, *questions("river", 3))) < 20
    await prefilled(client, *questions("water", 4))  # It takes every slot, and evicts "house".
    assert sum(each.stat().st_size for each in registry.prompt_folder.iterdir()) <= room
    assert sum(await prefilled(client, *questions("river", 3))) < 20
    assert len(list(registry.prompt_folder.iterdir())) == 2


async def test_idle_slots_make_room_for_a_restore(gateway):
    _, client = gateway
    await prefilled(client, *questions("river"))
    # These are too short to be saved, and they fill the cache.
    await prefilled(client, *(f" {word}" * 250 for word in ("a", "I", "to", "of")))
    assert sum(await prefilled(client, *questions("river", 3))) < 20


@pytest.mark.parametrize("salt", ["", "a tenant"])
async def test_a_burst_leaves_no_tokens_behind_and_loses_no_prompt(gateway, monkeypatch, salt):
    registry, client = gateway
    model = registry.default
    monkeypatch.setattr("llama_gateway.scheduling.replica_state._TOKENS_IN_A_PASS", 0)
    await prefilled(client, "Hi")
    await prefilled(client, "Hello", *(chats := [" river" * 250, " house" * 250]), cache_salt=salt)
    await prefilled(client, "Hi", max_tokens=300)
    state = model.queue.scheduler.replicas[model.replica]
    await until(lambda: not state.running and state.stale_slot() is None)

    ask = model.replica.upstream.ask_json
    saved = [await ask(f"/slots/{n}?action=save", {"filename": "count"}) for n in range(4)]
    assert sorted(each["n_saved"] > 0 for each in saved) == [False, False, False, True]
    for chat in chats:
        assert sum(await prefilled(client, f"{chat} and then", cache_salt=salt)) < 20


async def test_a_full_disk_costs_only_prefills(gateway, caplog):
    registry, client = gateway
    reserve = registry.store.reserve

    async def reserve_on_a_full_disk(size):
        (registry.prompt_folder / (name := await reserve(size))).symlink_to("/dev/full")
        return name

    registry.store.reserve = reserve_on_a_full_disk
    assert max(await prefilled(client, *questions("river"))) > SHARED
    assert caplog.text.count("prompts are not copied") == 1
    assert (registry.store.size, list(registry.prompt_folder.iterdir())) == (0, [])
    assert registry.default.crashes.restarts == 0


async def test_a_stream_is_watched_while_its_reader_has_stalled(gateway, monkeypatch):
    registry, client = gateway
    reading, write = asyncio.Event(), Responder._write

    async def stalled_write(responder, data):
        await reading.wait()
        await write(responder, data)

    monkeypatch.setattr(Responder, "_write", stalled_write)
    monkeypatch.setattr("llama_gateway.http.respond._outlet_to", lambda *_, **__: None)
    body = {"prompt": "Hi", "stream": True} | ONLY_CATS
    async with client.post("/v1/completions", json=body) as response:
        [grant] = registry.default.queue.scheduler.running
        first = grant.reserved
        await until(lambda: grant.reserved > first)
        assert grant.generated < first
        reading.set()
        assert b" cat" in await response.content.readline()
    await until(lambda: not registry.default.queue.scheduler.running)


async def test_a_full_queue_refuses_a_prompt_before_it_is_tokenized(gateway, monkeypatch):
    registry, client = gateway
    model, counted = registry.default, []
    count_prompt = model.replica.engine.count_prompt
    monkeypatch.setattr(model.queue.scheduler, "_size", 1)
    monkeypatch.setattr(
        model.replica.engine, "count_prompt", lambda call: counted.append(1) or count_prompt(call)
    )
    model.queue.pause(model.replica)
    waiting = asyncio.create_task(prefilled(client, "first"))
    await until(lambda: model.waiting)
    assert (await client.post("/v1/completions", json={"prompt": "second"})).status == 429
    model.queue.open(model.replica, model.replica.capacity)
    assert (len(await waiting), len(counted)) == (1, 1)


# It adds 400 tokens for a system message or for an argument, and 1,200 for one word.
WORDY = (
    "{% for m in messages %}{{ m.content }}{% if m.role == 'system' or more %}{{ '7' * 400 }}"
    "{% elif m.content == 'Surprise' %}{{ '7' * 1200 }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("gateway", [("-c", "16384", "--chat-template", WORDY)], indirect=True)
async def test_a_short_prompt_is_reserved_for_without_being_tokenized(gateway, monkeypatch):
    registry, client = gateway
    engine, scheduler = registry.default.replica.engine, registry.default.queue.scheduler
    monkeypatch.setattr(engine, "count_prompt", asked := Mock(wraps=engine.count_prompt))
    count, reserved = scheduler.count, []

    def noting(grant, prompt):
        reserved.append(grant.reserved)
        count(grant, prompt)
        reserved.append(grant.reserved)

    monkeypatch.setattr(scheduler, "count", noting)

    async def chat(text, *before, **more):
        """Say whether it was tokenized, and whether enough was reserved from the start."""
        asked.reset_mock()
        body = {"messages": [*before, {"role": "user", "content": text}], "max_tokens": 2}
        answer = await client.post("/v1/chat/completions", json=body | ONLY_CATS | more)
        at_first, corrected = reserved[-2:]
        assert corrected == (await answer.json())["usage"]["prompt_tokens"] + 2
        return asked.called, at_first >= corrected

    assert await chat("Hi") == await chat("7" * 250) == (False, True)
    assert await chat("Hi", {"role": "system", "content": "Hi"}) == (False, True)
    assert await chat(" river" * 250) == (True, True)
    assert await chat("Hi", chat_template_kwargs={"more": True}) == (True, True)
    asked.reset_mock()
    await prefilled(client, "Hi", logprobs=1)  # It is answered whole, so no count comes in time.
    assert asked.called
    assert await chat("Surprise") == (False, False)
    assert await chat("Surprise") == (True, True)
