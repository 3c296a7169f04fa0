import gzip
import itertools
import json
import random
import signal
import threading
from collections import Counter
from unittest import mock

import pypdfium2
import pytest
from PIL import Image

from llama_gateway.api.body import upload
from llama_gateway.tools.batch import cli, scans, sender
from llama_gateway.tools.batch.window import Window
from llama_supervisor.errors import StartupError
from tests.gateway.tools.batch.stand_in import echo, read_lines, running_stand_in, start
from tests.support import pdfs, pictures
from tests.support.gateway import free_port, wait_for


@pytest.fixture
def server():
    with running_stand_in() as running:
        yield running


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(server, output, tmp_path, monkeypatch):
    """Run the command on a list of prompts, on a file's bytes, or on a path."""
    monkeypatch.setattr(sender, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(source, *arguments):
        if isinstance(source, list):
            source = jsonl(source).encode()
        if isinstance(source, bytes):
            (tmp_path / "in.jsonl").write_bytes(source)
            source = tmp_path / "in.jsonl"
        server.bodies.clear()
        return cli.main([str(source), "--url", server.url, "--output", str(output), *arguments])

    return run


def jsonl(prompts, **style):
    return "".join(json.dumps({"prompt": p}, ensure_ascii=False, **style) + "\n" for p in prompts)


def texts(output):
    lines = read_lines(output)
    assert [line["record"] for line in lines] == list(range(1, len(lines) + 1))
    return [line.get("text") for line in lines]


def sent(server):
    return sorted(json.loads(body)["prompt"] for body in server.bodies)


def test_kills_lose_and_double_nothing(server, output, tmp_path):
    rng, prompts = random.Random(1), [f"p{number % 500}" for number in range(600)]
    (source := tmp_path / "in.jsonl").write_text(jsonl(prompts))
    kills = sorted(rng.sample(range(1, 600), 4))
    for moment in kills:

        def kill_then_answer(body, moment=moment):
            if len(server.bodies) >= moment:
                process.kill()
            return echo(body)

        server.answer = kill_then_answer
        with start(source, output, "--url", server.url) as process:
            assert process.wait() == -signal.SIGKILL
    server.answer = echo
    with start(source, output, "--url", server.url) as process:
        assert process.wait() == 0
    assert texts(output) == [prompt.upper() for prompt in prompts]
    assert len(server.bodies) <= 600 + 4 * len(kills)  # Only what was in flight is sent again.


def test_a_file_that_is_torn_anywhere_is_finished(run, server, output):
    run(["a", "é", "c"])
    whole = output.read_bytes()
    for size in [1, 5, whole.index("É".encode()) + 1, *random.Random(2).sample(range(150), 12)]:
        for tail in (b"", b"\0" * 9):
            output.write_bytes(whole[:size] + tail)
            assert run(["a", "é", "c"]) == 0
            assert output.read_bytes() == whole
            assert len(server.bodies) <= 3 - whole[:size].count(b"\n")


def test_a_changed_input_keeps_the_results_that_still_apply(run, server, output):
    run(["a", "b", "b", "c", "d"])
    assert run(["new", "d", "b", "a", "a", "c2"]) == 0
    assert sent(server) == ["a", "c2", "new"]
    assert texts(output) == ["NEW", "D", "B", "A", "A", "C2"]
    stale = read_lines(output.with_name("out.jsonl.stale"))
    assert [line["text"] for line in stale] == ["B", "C"]


@pytest.mark.parametrize("foreign", [None, b'{"prompt": "a"}\n', b"notes", b"[1]\n"])
def test_another_job_s_output_is_left_alone(run, output, foreign):
    run(["other"])
    output.write_bytes(before := foreign or output.read_bytes())
    with pytest.raises(StartupError, match="Choose another --output"):
        run(["a"])
    assert output.read_bytes() == before


def test_two_runs_cannot_share_an_output(run, server, output, tmp_path):
    release = threading.Event()
    server.answer = lambda body: release.wait() and echo(body)
    (source := tmp_path / "first.jsonl").write_text(jsonl("abcdef"))
    with start(source, output, "--url", server.url) as first:
        try:
            wait_for(lambda: len(server.bodies) == 4, "one request more than the three slots")
            with pytest.raises(StartupError, match="Another run is writing"):
                run(source)
            first.terminate()
            assert "Run the same command again" in first.communicate()[0]
        finally:
            release.set()
    assert first.returncode == 130


def test_only_passing_failures_are_retried(run, server, output, capsys):
    def error(kind):
        return {"error": {"message": f"a \x1b[2J{kind}", "type": kind}}

    script = {
        "busy": [(429, {}), (200, error("rate_limit_error")), (503, {}), (None, None)] * 2,
        "flaky": [(502, {}), (200, error("server_error"))],
        "broken": [(200, error("server_error"))] * 3,
        "wrong": [(200, error("invalid_request_error"))],
    }
    server.answer = lambda body: (script[json.loads(body)["prompt"]] or [echo(body)]).pop()
    assert run(list(script)) == 1
    assert Counter(sent(server)) == {"busy": 9, "flaky": 3, "broken": 3, "wrong": 1}
    assert texts(output) == ["BUSY", "FLAKY", None, None]
    assert "record 4: a  [2Jinvalid_request_error" in capsys.readouterr().out
    assert run(list(script)) == 0
    assert sent(server) == ["broken", "wrong"]
    assert texts(output) == ["BUSY", "FLAKY", "BROKEN", "WRONG"]


def test_calls_that_time_out_together_are_run_fewer_at_a_time(run, server, output):
    together = {8: threading.Barrier(8, timeout=60), 12: threading.Barrier(4, timeout=60)}
    calls = itertools.count(1)

    def time_out_unless_few(body):
        number = next(calls)
        if number <= 12:
            together[8 if number <= 8 else 12].wait()
        is_late = number <= 12 or b"endless" in body
        return (504, {}) if is_late else echo(body)

    server.answer = time_out_unless_few
    sizes = []
    timed_out = Window.timed_out
    with mock.patch.object(Window, "timed_out", lambda w, n: sizes.append(n) or timed_out(w, n)):
        assert run([*"abcdefg", "endless"], "--concurrency", "8") == 1
    assert sizes == [8] * 8 + [4] * 4 + [2, 1, 1, 1]
    assert texts(output) == [*"ABCDEFG", None]


@pytest.mark.parametrize(("status", "message"), [(503, "No record was answered"), (404, "404")])
def test_a_server_that_serves_nothing_stops_the_run(run, server, output, status, message):
    server.answer = lambda _: (status, {})
    with pytest.raises(StartupError, match=message):
        run(list("abcdefgh"), "--patience", "0.2")
    assert output.read_bytes() == b""


@pytest.mark.parametrize(
    ("arguments", "at_once"), [([], 7), (["--model", "small"], 3), (["--model", "later"], 10)]
)
def test_the_chosen_model_s_slots_are_filled(run, server, output, caplog, arguments, at_once):
    def models():
        slots = {"small": 2, "wide": 6, "later": 9 if server.bodies else 0}
        return [{"name": name, "model": "", "slots": count} for name, count in slots.items()]

    server.models = models
    with caplog.at_level("INFO"):
        assert run(list("abcdefghijkl"), *arguments) == 0
    assert f", {at_once} at a time" in caplog.text
    assert texts(output) == list("ABCDEFGHIJKL")


def test_a_wrong_address_fails_at_once(run):
    with pytest.raises(StartupError, match="Nothing answers"):
        run(["a"], "--url", f"http://127.0.0.1:{free_port()}")


PROMPTS = ["é\u2028x", "}"]
CLEAN = jsonl(PROMPTS)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig") + b"\x1a",
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n\n \n").encode("utf-16"),
        CLEAN.strip().encode("utf-16-be"),
        b"".join(jsonl([each]).encode("utf-8-sig") for each in PROMPTS),
        gzip.compress(CLEAN.encode(), mtime=0),
        jsonl(PROMPTS, indent=2).encode(),
        json.dumps([{"prompt": each} for each in PROMPTS], indent=2).encode(),
    ],
)
def test_a_file_is_the_same_however_it_was_saved(run, server, output, saved):
    run(CLEAN.encode())
    assert run(saved) == 0
    assert (texts(output), server.bodies) == (["É\u2028X", "}"], [])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b",}\n', "line 3: .* Remove the comma"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}\n', "line 2: This is not UTF-8"),
        (b'"a"\n', "line 1: A record must be an object"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        (b"\n", "holds no request"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_sent(run, server, saved, message):
    with pytest.raises(StartupError, match=message):
        run(saved)
    assert not server.bodies


def test_options_fill_in_only_what_a_record_lacks(run, server):
    server.answer = lambda _: (200, {})
    records = b'{"model": "own"}\n{"custom_id": "x", "body": {"seed": 2}}'
    run(records, "--model", "given", "--field", "seed=1", "--concurrency", "1")
    assert list(map(json.loads, server.bodies)) == [
        {"model": "own", "seed": 1},
        {"custom_id": "x", "body": {"seed": 2, "model": "given"}},
    ]


@pytest.mark.parametrize("whole_pdf_bytes", [0, 10**6])
def test_a_folder_is_read_page_by_page(run, server, output, tmp_path, monkeypatch, whole_pdf_bytes):
    def read(body):
        form = upload.from_form(body, "")
        content, page = form["images"][0], int(form["pages"])
        text = f"{form['prompt']} {page}"
        if content.startswith(b"%PDF"):
            document = pypdfium2.PdfDocument(content)
            text = f"{document[page - 1].get_textpage().get_text_range()} of {len(document)}"
        return 200, {"results": [{"index": 0, "text": text}]}

    monkeypatch.setattr(scans, "_WHOLE_PDF_BYTES", whole_pdf_bytes)
    server.answer, folder = read, tmp_path / "scans"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub/loop").symlink_to(folder)
    for name, content in {
        "a.PDF": pdfs.written("one", "two"),
        "fax": pictures.tiff(*[Image.new("L", (8, 8))] * 2),
        "sub/é.png": pictures.swatch(),
        "._a.PDF": b"resource fork",
        "Thumbs.db": b"\xd0\xcf",
    }.items():
        (folder / name).write_bytes(content)
    assert run(folder, "--prompt", "Read", "--concurrency", "1") == 0
    pages = 2 if whole_pdf_bytes else 1
    assert [(line["file"], line["page"], line["text"]) for line in read_lines(output)] == [
        ("a.PDF", 1, f"one of {pages}"),
        ("a.PDF", 2, f"two of {pages}"),
        ("fax", 1, "Read 1"),
        ("fax", 2, "Read 2"),
        ("sub/é.png", 1, "Read 1"),
    ]
    (folder / "sub/é.png").write_bytes(pictures.swatch(colour="blue"))
    run(folder, "--prompt", "Read")
    assert (len(server.bodies), len(read_lines(output))) == (1, 5)


def test_the_order_of_fields_makes_no_other_job(run, server):
    run(["a"], "--field", "seed=1", "--field", "top_k=2")
    assert run(["a"], "--field", "top_k=2", "--field", "seed=1") == 0
    assert not server.bodies


def test_a_dash_is_no_output(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match="is not a file"):
        run(["a"], "--output", "-")


def test_a_run_ends_well_though_nobody_reads_its_summary(server, output, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(jsonl("abc"))
    with start(source, output, "--url", server.url) as process:
        process.stdout.close()
        assert process.wait() == 0
    assert texts(output) == ["A", "B", "C"]
