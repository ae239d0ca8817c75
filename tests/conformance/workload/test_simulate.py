import signal
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
from pytest import approx

from benchmarks.workloads import implied_hit_rate
from stepcheck import Config
from stepcheck.run.runner import serve
from stepcheck.scenarios import scenario_file
from stepcheck.workload.file import load
from stepcheck.workload.formats import Hints
from stepcheck.workload.meter import Meter
from stepcheck.workload.sender import Sender
from stepcheck.workload.statistics import Series
from stepcheck.workload.timing import Cost
from stepcheck_adapters.reference import Reference
from stepcheck_spec import ledger
from tests.browser import opened
from tests.command import stepcheck
from tests.conformance.workload.support import ROUND, conversations, simulate, traffic, vidur
from tests.project import CHECKOUT, Project

EAGER = "tests.conformance.workload.engines:Eager"
MINIMAL = f"{CHECKOUT}/examples/minimal_engine.py:MinimalEngine"


def test_the_figures_agree_with_arithmetic():
    """With a budget of 8, a step of n tokens ends 0.1 + 0.01 n seconds after it began:

    0.18 a's first 8;  0.36 a's last 4, b's first 4;  0.49 a decodes, b's last 2;  0.60 b decodes.
    Then nothing until c arrives at 5, and ends at 5.11.
    """
    file = vidur((0, 12, 2), (0.1, 6, 2), (5, 1, 1))
    got = simulate(file, *ROUND, "--max-batch-tokens", 8, "--block-size", 4, "--num-blocks", 10)
    expected = {
        "requests": 3,
        "output_tokens": 5,
        "steps": 5,
        "rows": 7,
        "modelled_seconds": 5.11,
        "tokens_per_second": 5 / 5.11,
        "first_token_median": 0.36,
        "first_token_p99": 0.39,
        "between_tokens_median": 0.11,
        "between_tokens_p99": 0.13,
        "longest_wait": 0.39,
        "budget_use": (8 + 8 + 3 + 1 + 1) / 40,
        "pool_use": (3 + 5 + 6 + 2 + 1) / 50,
        "pool_use_peak": 0.6,
        "preemptions": 0,
    }
    assert {key: got[key] for key in expected} == approx(expected)
    assert got["waiting_seconds"] == approx({"not yet submitted": 0.08})


def test_a_preemption_is_counted_once_with_what_it_recomputes():
    """b loses its 4 computed positions when a needs the second block, and redoes them in two."""
    limits = "--block-size", 4, "--num-blocks", 2, "--max-batch-tokens", 3
    got = simulate(vidur((0, 1, 7), (0, 2, 4)), *limits)
    assert (got["preemptions"], got["recomputed_tokens"]) == (1, 4)
    assert got["waiting_seconds"]["cache-capacity"] > 0


def test_a_client_that_holds_back_is_still_waiting():
    got = simulate(vidur(*[(0, 1, 1)] * 3), *ROUND, "--concurrency", 1)
    assert got["longest_wait"] == 0.33
    assert got["waiting_seconds"] == approx({"not yet submitted": 0.11 + 0.22})


def test_an_idle_rank_runs_placeholders():
    assert simulate(vidur((0, 1, 9), (0, 1, 2)), "--ranks", 2)["placeholder_steps"] == [0, 7]


def test_the_hit_rate_is_what_the_ids_imply():
    file = conversations(40)
    got = simulate(file)
    assert got["prefix_hit_rate"] == approx(implied_hit_rate(file, 40), abs=1e-12)
    assert got["prefix_hit_rate"] > 0.2
    assert simulate(file, "--no-prefix-cache")["prefix_hit_rate"] == 0


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        (MINIMAL, []),
        ("reference-phased", ["--ranks", 3, "--overlap", 1]),
        ("reference", ["--draft-tokens", 2, "--num-blocks", 80]),
    ],
)
def test_every_token_is_served(engine, flags):
    file = traffic(60)
    wanted = sum(int(line.split(",")[2]) for line in file.read_text().splitlines()[1:])
    got = simulate(file, *flags, engine=engine)
    assert (got["verdict"], got["requests"], got["output_tokens"]) == ("pass", 60, wanted)


def test_what_does_not_fit_is_never_dropped_in_silence():
    file = vidur((0, 5, 1), (1, 100, 1))
    assert simulate(file, "--max-model-len", 50)["refused"] == 1
    refusal = simulate(
        file,
        "--max-model-len",
        50,
        engine="tests.conformance.workload.engines:Changeable",
        status=2,
    )
    assert "vidur.csv, line 3: this request has 101 tokens" in refusal
    assert "ranks from 2 to 1" in simulate(file, "--ranks", 2, engine=MINIMAL, status=2)


def test_a_violation_is_cut_down():
    file = vidur(*[(at, 300, 20) for at in range(50)], *[(60, 3000, 20)] * 4)
    engine = "tests.conformance.explain.engines:Greedy"
    got = simulate(file, engine=engine, status=1)
    assert (got["verdict"], got["violation"]["rule"]) == ("fail", "token-budget")
    assert len(scenario_file.load(Path(got["scenario"])).requests) == 1
    assert stepcheck("replay", got["scenario"], "--engine", engine).exit_code == 1


def test_an_engine_may_die():
    file, engine = vidur((0, 5, 2), (1, 777, 1)), "tests.conformance.workload.engines:Dies"
    got = simulate(file, "--record", "run.jsonl.gz", engine=engine, status=1)
    assert (got["violation"]["rule"], got["violation"]["step"]) == ("no-crash", 2)
    assert len(scenario_file.load(Path(got["scenario"])).requests) == 1
    assert "no-crash broken at step 2" in stepcheck("check", "run.jsonl.gz").output


@pytest.mark.parametrize("flags", [[], ["--python", sys.executable]], ids=["here", "over stdio"])
def test_an_engine_plays_with_its_own_defaults(flags, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    config = simulate(traffic(3), *flags, engine=EAGER)["config"]
    assert (config["overlap"], config["prefix_cache"]) == (1, True)
    assert (config["draft_tokens"], config["options"]) == (0, {"kept": 70})


def test_the_user_s_settings_come_before_the_engine_s_defaults():
    config = simulate(traffic(3), "--no-prefix-cache", engine=f"{EAGER}@overlap=0,kept=1")["config"]
    assert (config["overlap"], config["prefix_cache"], config["options"]) == (0, False, {"kept": 1})
    assert "overlaps" in simulate(traffic(3), engine=EAGER.replace("Eager", "Misspelt"), status=2)


def test_engines_are_compared_in_a_table_and_in_plots(tmp_path):
    file = traffic(60).rename("<img src=x>.csv")
    both = "--engine", "reference", "--engine", "reference-static"
    printed = stepcheck("simulate", file, *both, "--html", "out.html").stdout
    assert "Modelled, not measured" in printed
    assert "reference-static conforms" in printed
    [waits] = [line for line in printed.splitlines() if "to first token*, median" in line]
    continuous, static, ratio = (float(cell.split()[0]) for cell in waits.split("│")[1:])
    assert ratio == approx(static / continuous, rel=0.005)
    assert ratio > 3
    with opened(tmp_path / "out.html") as page:
        assert page.locator("h1").inner_text() == "<img src=x>.csv"
        assert "over 2.95 s. Format: Vidur." in page.locator("#workload").inner_text()
        assert page.locator("polyline").count() == 5 * 2
        assert f"{static:g} s" in page.locator("#figures").inner_text()


READ_A_PLOT = """figure => {
    const axis = (name, along) => [...figure.querySelectorAll(name)].map(
        (text) => [text[along].baseVal[0].value, Number(text.textContent.replaceAll(",", ""))]);
    const curves = [...figure.querySelectorAll("polyline")].map(
        (line) => [...line.points].map((point) => [point.x, point.y]));
    return [axis(".tick", "x"), axis(".level", "y"), curves];
}"""


def read_off(page, name, scale=lambda value: value):
    """Each engine's curve, in the units that the axes show."""
    ticks, levels, curves = page.locator(f"#{name}").evaluate(READ_A_PLOT)
    levels = sorted((place, scale(value)) for place, value in levels)
    for curve in curves:
        xs, ys = np.array(curve).T
        yield np.interp(xs, *np.array(ticks).T), np.interp(ys, *np.array(levels).T)


def test_the_plots_agree_with_the_table(tmp_path):
    """Steps differ widely in length and there is a lull, so a mean over time is far from one over
    steps."""
    file = vidur(*((at / 10 + 9 * (at > 20), 50 + 97 * at, 5 + at) for at in range(40)))
    both = "--engine", "reference", "--engine", "reference-static"
    assert stepcheck("simulate", file, *both, "--html", "out.html").exit_code == 0
    with opened(tmp_path / "out.html", width=720) as page:

        def figures(label):
            cells = page.locator("#figures tr", has_text=label).locator("td").all_inner_texts()
            one, other, ratio = (
                float(cell.split()[0].strip("%").replace(",", "")) for cell in cells
            )
            assert ratio == approx(other / one, rel=0.05)
            return [one, other]

        for name, label in {
            "budget-use": "budget use, mean over steps",
            "pool-use": "pool use, mean over steps",
            "throughput": "throughput",
        }.items():
            means = [np.average(y[1::2], weights=x[1::2] - x[::2]) for x, y in read_off(page, name)]
            assert means == approx(figures(label), abs=0.06, rel=0.005), name
        for percentile, label in ((50, "median"), (99, "p99")):
            curves = read_off(page, "first-token", np.log10)
            heights = [10 ** np.interp(percentile - 0.5, x, y) for x, y in curves]
            assert heights == approx(figures(f"to first token*, {label}"), rel=0.005)
        assert page.evaluate("document.documentElement.scrollWidth") == 720


def test_a_series_keeps_its_means_as_it_widens():
    series = Series(("level",))
    for second in range(10_000):
        series.add(second, 0.5, 4 if second < 5000 else 8)
    points = series.stairs(10_000)["level"]
    assert 120 <= len(points) <= 240
    assert [points[0][1], points[-2][1]] == approx([2, 4], rel=0.02)


def test_old_requests_give_back_their_memory(monkeypatch):
    monkeypatch.setattr(ledger, "REMEMBERED_TOKENS", 5000)
    config = Config(512, 8, 16, 100, 1024, chunked_prefill=True, prefix_cache=True)

    def peak(requests):
        sender = Sender(load(vidur(*[(0, 400, 2)] * requests), Hints()), 1, 16)
        tracemalloc.start()
        assert not serve(Reference, config, sender, Meter(config, Cost(), sender)).violation
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    # To keep a request would take 16 bytes for each of its 400 tokens. Its id is all that stays.
    assert (peak(1000) - peak(100)) / 900 < 400 * 16 / 8


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_a_readable_recording(tmp_path, how):
    file, record = vidur(*[(0, 50, 100_000)] * 50), tmp_path / "run.jsonl"
    flags = "--engine", "reference", "--record", record
    with Project(tmp_path, empty=True).start("stepcheck", "simulate", file, *flags) as process:
        while not (record.exists() and record.stat().st_size > 50_000):
            assert process.poll() is None
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children()
        process.send_signal(how)
        assert "Traceback" not in process.communicate(timeout=60)[0]
    assert workers
    _, left = psutil.wait_procs(workers, timeout=10)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)
    assert "where the file is cut off" in stepcheck("check", record).output
