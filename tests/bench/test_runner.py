from bench.compare.columns import BARE, GATEWAY, NGINX, TUNED, Lab
from bench.compare.runner import Runner
from bench.compare.schedule import Sitting, merge_tuned, sittings
from bench.compare.tuning import Tuner


def test_the_gateway_supervises_the_stand_in_and_columns_do_equal_work(tmp_path):
    lab = Lab(tmp_path, ["--threads", "1", "--parallel", "1"])
    runner = Runner(lab, Tuner(lab, tmp_path, 1), scale=0.1)
    cells = list(runner.run(Sitting(("hop",), (GATEWAY, BARE), 1)))
    assert [cell.column for cell in cells] == [GATEWAY, BARE]
    for cell in cells:
        assert (cell.errors, cell.generated_tokens) == ({}, 100)
        assert len(cell.samples["median ms"]) == 2
        assert "bench.standin" in cell.engine_argv


def test_columns_rotate_and_measured_cells_are_skipped():
    left = sittings(["chats"], [NGINX, GATEWAY], 2, {("chats", NGINX, 1)})
    assert [(*each.columns, each.round) for each in left] == [
        (GATEWAY, 1),
        (GATEWAY, 2),
        (NGINX, 2),
    ]


def test_columns_that_take_turns_are_measured_again_together():
    [left] = sittings(["events"], [NGINX, GATEWAY], 1, {("events", NGINX, 1)})
    assert left.columns == (NGINX, GATEWAY)


def test_the_large_models_workloads_share_a_server_unless_their_settings_differ():
    names = ("1.7b-16-callers", "1.7b-rag", "1.7b-one-caller")
    settings = dict(zip(names, "aab", strict=True))
    assert list(merge_tuned(list(sittings(names, [GATEWAY, TUNED], 1)), settings.get)) == [
        Sitting(names, (GATEWAY,), 1),
        Sitting(names[:2], (TUNED,), 1),
        Sitting(names[2:], (TUNED,), 1),
    ]


def test_tuned_settings_are_kept_and_borrowed_only_where_there_are_none(tmp_path):
    for name in ("1.7b-rag", "1.7b-one-caller"):
        (tmp_path / f"{name}.json").write_text(f'{{"settings": {{"FOR": "{name}"}}}}')
    tuner = Tuner(Lab(tmp_path), tmp_path, 1, borrowed="1.7b-rag")
    assert tuner.settings("1.7b-16-callers") == {"FOR": "1.7b-rag"}
    assert tuner.settings("1.7b-one-caller") == {"FOR": "1.7b-one-caller"}
