import os
import re

import pytest

from llama_gateway.telemetry.stderr import BackgroundWriter

LINE = b"x" * 999 + b"\n"


@pytest.mark.parametrize("blocking", [True, False])
def test_each_line_is_either_written_whole_or_counted(blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    writer = BackgroundWriter(writing, backlog=100_000)
    for _ in range(1000):
        writer.write(LINE)
    writer.drain(0.05)
    assert writer.dropped > 800

    written = reported = 0
    with os.fdopen(reading, "rb") as pipe:
        while written + reported < 1000:
            if (line := pipe.readline()) == LINE:
                written += 1
            else:
                reported += int(re.search(rb"WARNING (\d+) lines", line)[1])
    assert (written, reported) == (1000 - writer.dropped, writer.dropped)
    os.close(writing)


def test_a_closed_pipe_loses_lines_and_nothing_else():
    reading, writing = os.pipe()
    os.close(reading)
    writer = BackgroundWriter(writing)
    writer.write(LINE * 3)
    writer.drain(30)
    assert writer.dropped == 3
    os.close(writing)
