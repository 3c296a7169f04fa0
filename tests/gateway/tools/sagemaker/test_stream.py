import json
from itertools import pairwise

import pytest
from botocore.eventstream import EventStreamBuffer
from hypothesis import given
from hypothesis import strategies as st

from llama_gateway.tools.sagemaker.eventstream import Scrambler, payload_frame
from llama_gateway.tools.sagemaker.stream import StreamError, StreamParser, read_records, text_of

texts = st.lists(st.text(), min_size=1, max_size=6)


def dumps(record):
    return json.dumps(record, ensure_ascii=False).encode()


def events(records, newline=b"\n"):
    return b"".join(b"data: " + dumps(record) + newline * 2 for record in records)


def chat(words, newline=b"\n"):
    chunks = [{"choices": [{"delta": {"content": word}}]} for word in words]
    return b":" + newline * 2 + events(chunks, newline) + b"data: [DONE]" + newline * 2


def lmi(words):
    records = [{"token": {"text": word}, "generated_text": None} for word in words]
    records[-1]["generated_text"] = "".join(words)
    return b"".join(dumps(record) + b"\n" for record in records)


def native(words):
    return events([*({"content": word, "stop": False} for word in words), {"stop": True}])


def anthropic(words):
    deltas = events({"type": "content_block_delta", "delta": {"text": word}} for word in words)
    return deltas + b"event: message_stop\n" + events([{"type": "message_stop"}])


def responses(words):
    deltas = [{"type": "response.output_text.delta", "delta": word} for word in words]
    return events([*deltas, {"type": "response.completed"}])


dialects = st.sampled_from([chat, lambda w: chat(w, b"\r\n"), lmi, native, anthropic, responses])


@given(dialects, texts, st.data())
def test_any_split_gives_the_same_text(dialect, words, data):
    stream = dialect(words)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    parts = [stream[start:end] for start, end in pairwise([0, *cuts, len(stream)])]
    assert "".join(map(text_of, read_records(parts))) == "".join(words)


@given(dialects, texts, st.data())
def test_any_cut_is_noticed(dialect, words, data):
    stream = dialect(words).rstrip()
    cut = data.draw(st.integers(0, len(stream) - 1))
    with pytest.raises(StreamError):
        list(read_records([stream[:cut]]))


@given(st.lists(st.binary()))
def test_junk_raises_nothing_but_stream_error(parts):
    with pytest.raises(StreamError):
        list(read_records([*parts, b"\n{"]))


def test_a_record_arrives_with_its_newline():
    parser = StreamParser()
    assert parser.feed(b'data: {"a": "\xc3') == []
    assert parser.feed(b'\xa9"}\n') == [{"a": "é"}]


def test_a_whole_answer_needs_no_newline():
    answer = {"choices": [{"message": {"content": "Paris"}}]}
    assert [text_of(record) for record in read_records([dumps(answer)])] == ["Paris"]


@pytest.mark.parametrize("error", [{"message": "it died"}, "it died"])
def test_an_error_record_raises_after_the_text_before_it(error):
    records = read_records([events([{"content": "so far"}, {"error": error}])])
    assert text_of(next(records)) == "so far"
    with pytest.raises(StreamError, match=r"^it died$"):
        next(records)


@given(st.lists(st.binary(), min_size=1))
def test_botocore_reads_our_frames(parts):
    buffer = EventStreamBuffer()
    buffer.add_data(b"".join(map(payload_frame, parts)))
    assert [message.payload for message in buffer] == parts


@given(st.integers(), st.lists(st.binary(max_size=400)))
def test_scrambling_keeps_the_bytes_and_repeats_with_its_seed(seed, chunks):
    def scramble(chunks):
        scrambler = Scrambler(seed)
        return [part for chunk in chunks for part in scrambler.feed(chunk)] + scrambler.finish()

    assert b"".join(scramble(chunks)) == b"".join(chunks)
    assert scramble(chunks) == scramble([b"".join(chunks)])
