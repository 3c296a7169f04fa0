import pytest

from llama_gateway.api import chat, embeddings, messages, native
from llama_gateway.api.demand import demand_of


def test_demand_counts_text_tokens_and_images_but_not_their_bytes():
    image = {"type": "image_url", "image_url": {"url": "data:" + "A" * 100_000}}
    content = [image, {"type": "text", "text": "rivers " * 600}]
    demand = demand_of(chat.SPEC, {"messages": [{"role": "user", "content": content}]})
    assert (demand.media, demand.limit, demand.prefix) == (1, None, ())
    assert 2000 < demand.prompt < 2200
    ids = demand_of(native.SPEC, {"prompt": [1, 2, 3], "n_predict": -1})
    assert (ids.slots, ids.prompt, ids.limit) == (1, 3, None)


@pytest.mark.parametrize(
    ("api", "body", "expected"),
    [
        (native, {"prompt": "a", "n_predict": 8}, (1, 8, False, True)),
        (native, {"prompt": ["a", "b"], "n": 3}, (6, None, False, False)),
        (native, {"prompt": "a", "ignore_eos": True, "id_slot": 0}, (1, None, True, True)),
        (messages, {"messages": [], "max_tokens": 4}, (1, 4, False, False)),
        (embeddings, {"input": ["a", "b"], "n": 3}, (2, 0, False, False)),
    ],
)
def test_slots_limit_and_placement_follow_from_the_body(api, body, expected):
    demand = demand_of(api.SPEC, body)
    assert (demand.slots, demand.limit, demand.exhaustive, demand.placeable) == expected
