import asyncio
import json

from llama_gateway.api.answers.single_call import single_call
from llama_gateway.wire import sse
from llama_gateway.wire.types import json_reply

OBSERVE = single_call({"tools": [{}], "parallel_tool_calls": False}).observe
CALLS = [{"id": "a"}, {"id": "b"}]


def test_a_whole_answer_keeps_the_first_call_of_each_choice():
    body = json.dumps({"choices": [{"message": {"tool_calls": CALLS}}] * 2}, separators=",:")
    answer = json.loads(asyncio.run(OBSERVE(json_reply(body.encode()))).body)
    assert answer["choices"] == [{"message": {"tool_calls": CALLS[:1]}}] * 2


def test_a_stream_keeps_the_first_call_and_its_end():
    deltas = [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(CALLS)]
    batch = sse.EventBatch.of([{"choices": [{"delta": each}]} for each in deltas], sse.DONE)
    sent = asyncio.run(OBSERVE(batch))
    assert [each["choices"][0]["delta"] for each in sse.records(sent)] == [
        {"tool_calls": [{"id": "a", "index": 0}]},
        {},
    ]
    assert sent.endswith(sse.DONE)
