from random import Random

from llama_gateway.tools.load.prose import Prose
from llama_gateway.tools.load.result import Result
from llama_gateway.tools.tune.traffic import PRESETS, own_traffic, preset_traffic
from llama_gateway.tools.tune.turns import Clock


def chat(system):
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": "?"}]}


def test_only_a_system_prompt_that_all_share_is_warmed_up():
    assert (
        own_traffic([chat("a"), chat("a")], stream=False).warm_up["messages"][0]["content"] == "a"
    )
    assert "messages" not in own_traffic([chat("a"), chat("b")], stream=False).warm_up
    plain = {"messages": [{"role": "user", "content": "?"}]}
    assert len(own_traffic([plain, plain], stream=False).warm_up["messages"]) == 1


def test_goals_stream_what_can_be_streamed():
    generated, embedded = own_traffic([chat("a") | {"seed": 7}, {"input": "a"}], stream=True).take(
        2, 1
    )
    assert (generated["stream"], generated["seed"], embedded) == (True, 7, {"input": "a"})


def test_no_request_is_sent_twice_to_one_engine():
    traffic = own_traffic([{"input": str(number)} for number in range(10)], stream=False)
    for _ in range(3):
        sent = [body["input"] for body in traffic.take(4, waves=64)]
        assert len(sent) == len(set(sent)) == 8


def test_a_presets_requests_differ():
    bodies = preset_traffic(PRESETS["rag"], stream=False).take(5, 10)
    assert len({body["messages"][1]["content"] for body in bodies}) == 50


def test_held_out_passages_are_not_in_the_text_that_is_tuned_on():
    tuned_on, held_out = Prose(Random(0)).passage(50_000), Prose(Random(0), held_out=True)
    assert not any(held_out.passage(80) in tuned_on for _ in range(200))


def test_a_clock_stands_still_between_turns():
    clock = Clock()
    clock.add_turn(10, 11)
    clock.add_turn(15, 17)
    result = clock.retime(Result(started=10.5, ended=16, token_times=[13, 15.5]))
    assert (result.started, result.token_times, result.ended, clock.elapsed) == (
        0.5,
        [1, 1.5],
        2,
        3,
    )
