import pytest

from bench.compare import report
from bench.compare.lines import lines
from bench.compare.plan import CEILING_WORKLOAD, HEADLINES, ROWS, WORKLOADS
from bench.compare.plot import plot
from bench.compare.trial import Cell


def cells(workload, metric, **columns):
    return [
        Cell(workload, column, number, "", {metric: [value]})
        for column, values in columns.items()
        for number, value in enumerate(values, 1)
    ]


def line(cells, label):
    return next(each for each in lines(cells) if each.row.label == label)


def test_every_row_has_its_columns_and_every_workload_a_row():
    assert {row.workload for row in (*ROWS, *HEADLINES)} == set(WORKLOADS) - {CEILING_WORKLOAD}
    for row in ROWS:
        needed = {row.ours} if row.kind == "value" else {row.ours, row.baseline}
        assert needed <= set(WORKLOADS[row.workload].columns)


def test_samples_are_compared_within_their_round():
    measured = cells("16-callers", "tokens/s", nginx=[100, 50, 200], gateway=[200, 150])
    assert line(measured, "16 callers").compared("gateway") == [2, 3]


@pytest.mark.parametrize(
    ("workload", "metric", "label", "gateway", "verdict"),
    [
        ("16-callers", "tokens/s", "16 callers", 19, "met"),
        ("16-callers", "tokens/s", "16 callers", 18.9, "**missed**"),
        ("events", "µs/event", "CPU for a stream", 35, "met"),
        ("events", "µs/event", "CPU for a stream", 36, "**missed**"),
        ("start", "idle MB", "The front's memory", 81, "**missed**"),
    ],
)
def test_targets(workload, metric, label, gateway, verdict):
    assert line(cells(workload, metric, nginx=[10], gateway=[gateway]), label).verdict() == verdict


def test_quick_errors_do_not_meet_a_target():
    nginx, gateway = cells("events", "µs/event", nginx=[1], gateway=[0.1])
    gateway.errors = {"HTTP 502": 50}
    assert "missed" in line([nginx, gateway], "CPU for a stream").verdict()
    assert "HTTP 502" in report.markdown([nginx, gateway])


def test_unequal_work_is_pointed_out():
    nginx, gateway = cells("mixed", "tokens/s", nginx=[1], gateway=[2])
    nginx.generated_tokens, gateway.generated_tokens = 1000, 900
    assert "gateway, round 1: 900 tokens, against 1000" in report.markdown([nginx, gateway])


def test_a_baseline_that_answered_nobody_still_renders(tmp_path):
    measured = cells("overload", "answers in time", nginx=[0, 10, 10], gateway=[70, 70, 50])
    assert "7.00" in report.markdown(measured)
    plot(measured, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("gateway", "verdict"), [(18, "met"), (17.9, "**missed**")])
def test_earlier_gains_are_guarded(gateway, verdict):
    measured = cells("16-callers", "tokens/s", nginx=[10], release=[20], gateway=[gateway])
    assert line(measured, "16 callers").against_release().verdict() == verdict


def test_the_headline_has_its_targets_and_the_ceiling_of_the_better_mode(tmp_path):
    columns = {"nginx": [2], "ollama": [4.5], "gateway": [4.2], "tuned": [5]}
    measured = cells("1.7b-shared-prompt", "tokens/s", **columns)
    for cell in measured:
        cell.prefilled_tokens, cell.generated_tokens = 1000, 60
    speeds = {"prefill, repacked": [50], "decode for 12, repacked": [60]}
    speeds |= {"prefill, not repacked": [100], "decode for 12, not repacked": [30]}
    measured.append(Cell(CEILING_WORKLOAD, "ceiling", 1, "", speeds))
    row = next(each for each in report.markdown(measured).splitlines() if "Shared" in each)
    *_, ceiling, default, tuned, ollama, _ = (each.strip() for each in row.split("|"))
    assert ceiling == "5"  # 60 tokens in 10 s of prefill and 2 s of decode
    assert [each.split()[-1] for each in (default, tuned, ollama)] == ["met", *["**missed**"] * 2]
    plot(measured, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").exists()
