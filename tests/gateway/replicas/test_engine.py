"""What the gateway learns of an engine that has just started."""

from dataclasses import replace
from types import SimpleNamespace

from llama_gateway.replicas.engine import Engine


class DyingUpstream:
    """It answers its first question, and no other."""

    async def ask_json(self, path, *_):
        return {"total_slots": 4} if path == "/props" else None

    async def ask(self, *_):
        return None

    async def send(self, *_):
        raise ConnectionRefusedError


async def test_an_engine_that_dies_while_it_is_asked_loses_no_feature():
    files = SimpleNamespace(model=None, projector=None)
    kinds = {"generates": True, "embeds": False, "reranks": False}
    plan = SimpleNamespace(files=files, choices=(), adapters=(), shared_cache=True, **kinds)
    engine = Engine(plan, DyingUpstream(), lambda: False)
    engine.features = known = replace(engine.features, continues=True)
    assert not await engine.learn()
    assert engine.features == known
