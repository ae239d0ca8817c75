import re
import shlex

import pytest

from stepcheck.explain import words
from stepcheck.explain.steps import read_run
from stepcheck.explain.timeline import lay_out
from stepcheck.files import outputs
from stepcheck.report import html as report_page
from stepcheck.report import markdown as job_summary
from stepcheck.run.runner import Streamer, play
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.reference import Reference
from tests.browser import opened
from tests.command import stepcheck
from tests.conformance.explain.engines import write_scenario
from tests.conformance.failures.engines import LEAKS_ON_A_STOP_TOKEN, LEAKS_ON_ABORT
from tests.conformance.failures.test_excuses import with_a_cure
from tests.conformance.features import test_caches_media_and_transfers as samples
from tests.conformance.report import cheats
from tests.conformance.report.test_cheats import report_on
from tests.project import CHECKOUT, Project

HOSTILE = [
    "</template><script>document.title='taken'</script>",
    '"><img src=x onerror="document.title=\'taken\'">',
    "{{ 7 * 7 }}&amp;<!--",
]


def test_a_long_run_with_hostile_ids(tmp_path):
    requests = [
        {"id": id, "prompt": 9, "max_tokens": 150, "arrives": 140 * index, "rank": index % 2}
        for index, id in enumerate(HOSTILE)
    ]
    limits = {"num_blocks": 60, "max_model_len": 200, "chunked_prefill": True, "ranks": 2}
    file, out = write_scenario(tmp_path / "s.json", requests, **limits), tmp_path / "out.html"
    assert stepcheck("explain", file, "--engine", "reference", "--html", out).exit_code == 0
    with opened(out) as page:
        heading, steps = page.locator(".detail h4"), page.locator(".grid button")
        assert steps.count() == 280 + 2 + 149
        labels = page.locator(".grid th[title]").all()
        assert page.locator(".lane th").all_inner_texts() == ["Rank 0", "Rank 1"]
        assert sorted(each.get_attribute("title") for each in labels) == sorted(HOSTILE)

        page.keyboard.press("Tab")
        for key, step in (("ArrowRight", 1), ("PageDown", 21), ("End", 430), ("ArrowLeft", 429)):
            page.keyboard.press(key)
            assert heading.inner_text() == f"Step {step}"

        for step, id in zip((0, 140, 280), HOSTILE, strict=True):
            steps.nth(step).click()
            assert f"{id} arrives" in page.locator(".detail").inner_text()
            assert page.locator(".blocks .written").count() >= 1
        assert page.locator("img").count() == 0
        assert page.title() == "stepcheck: s.json"


def test_the_report_opens_at_the_offending_step(tmp_path):
    project = Project(tmp_path)
    project.engine("""
        def __init__(self, config, executor):
            super().__init__(evolve(config, max_batch_requests=99), executor)
    """)
    assert project.suite("--stepcheck-scenarios=60", "--stepcheck-no-corpus")[0] == 1
    with opened(tmp_path / ".stepcheck/report.html") as page:
        assert "fails (request-limit)" in page.locator("h1").inner_text()
        assert "pass" in page.locator("#verdicts tr", has_text="kv-integrity").inner_text()
        assert page.locator("thead .broken.selected").count() == 1
        assert "request-limit broken: a batch has 2 rows" in page.locator(".detail").inner_text()


def explained(tmp_path, file, *engines):
    flags = [each for engine in engines for each in ("--engine", engine)]
    result = stepcheck("explain", file, *flags, "--html", tmp_path / "out.html")
    assert result.exit_code == 0, result.output
    return result.output, tmp_path / "out.html"


def test_engines_share_a_selection_which_starts_where_they_part(tmp_path):
    file = CHECKOUT / "examples/tutorial/one_rank.json"
    printed, out = explained(tmp_path, file, "reference", "reference-static")
    with opened(out) as page:
        sentence = "The engines part at step 1, over the request long."
        assert sentence in printed
        assert page.locator("#parting").inner_text() == sentence
        headings = page.locator(".detail h4")
        assert headings.all_inner_texts() == ["Step 1", "Step 1"]
        assert page.locator(".parting.selected").count() == 2
        assert page.locator("tr:has(.differs) th").all_inner_texts() == ["long", "long"]

        static = page.locator(".grid").last
        static.locator("button").nth(3).click()
        page.keyboard.press("ArrowLeft")
        assert headings.all_inner_texts() == ["Step 2", "Step 2"]
        page.keyboard.press("End")
        assert "is not in this engine's timeline" in page.locator(".detail").first.inner_text()

        rows = [row.split("\t") for row in page.locator("#milestones tbody tr").all_inner_texts()]
        assert len(rows) == 3
        for row in rows:
            assert re.search(" +│ ".join(row), printed)


def test_engines_that_agree_do_not_part(tmp_path):
    file = CHECKOUT / "examples/tutorial/one_rank.json"
    printed, out = explained(tmp_path, file, "reference", "reference@num_blocks=99")
    assert "The engines run the same rows in every step." in printed
    assert "≠" not in out.read_text()


def test_long_ids_are_told_apart():
    stem = "chatcmpl-" + "0" * 40
    ids = [
        f"{stem}-1",
        f"{stem}-2",
        f"{stem}x{stem}",
        f"{stem}y{stem}",
        f"{stem}y{stem}{stem}",
        "a",
    ]
    labels = words.labels(ids)
    assert len({*labels.values()}) == len(ids)
    assert max(map(len, labels.values())) <= 26
    assert [labels[each][-2:] for each in ids[:2]] == ["-1", "-2"]
    assert "x" in labels[ids[2]]


def test_a_new_failure_and_a_known_one_of_one_rule_in_a_narrow_window(tmp_path):
    project = Project(tmp_path)
    with_a_cure(project, LEAKS_ON_ABORT + LEAKS_ON_A_STOP_TOKEN)
    assert project.suite("--stepcheck-scenarios=60", "--stepcheck-no-corpus")[0] == 1
    with opened(tmp_path / ".stepcheck/report.html", width=720) as page:
        assert re.search(r"fails \(.*reclaim.*\), with 1 known defect", page.inner_text("h1"))
        assert "fail, also known" in page.locator("#verdicts tr", has_text="reclaim").inner_text()
        tags = page.locator("#rule-reclaim .tag").all_inner_texts()
        assert (tags[0], tags[-1]) == ("New", "Known")

        assert page.evaluate("document.documentElement.scrollWidth") == 720
        remarks = page.locator("td.remark:not(:empty)").all()
        assert min(each.bounding_box()["width"] for each in remarks) > 400

        for story, cause in ((".new", "which finished"), (".known", "which was aborted")):
            command = page.locator(f"#rule-reclaim {story} .command").first
            command.get_by_role("button", name="Copy").click()
            command.get_by_role("button", name="Copied").wait_for()
            assert command.locator(".folder").inner_text() == str(tmp_path)
            copied = pasted(page)
            assert copied == command.locator("pre").inner_text()
            status, output = project.run(*shlex.split(copied))
            assert status == 1
            assert cause in output


def pasted(page):
    page.evaluate("document.body.appendChild(document.createElement('input')).focus()")
    page.keyboard.press("Control+V")
    return page.locator("input").last.input_value()


@pytest.mark.parametrize(
    ("engine", "headline", "tone"),
    [
        (Reference, "passes", "good"),
        (cheats.Tiny, r"passes, with a narrow search and \d+ core rules? not exercised", "warn"),
    ],
)
def test_only_a_pass_without_provisos_is_green(tmp_path, engine, headline, tone):
    report = report_on(engine)
    if tone == "good":  # So short a search does not get to every rule.
        report.rules = {id: each for id, each in report.rules.items() if each.exercised}
    (out := tmp_path / "report.html").write_text(report_page.render(report))
    with opened(out) as page:
        assert re.fullmatch(headline, page.inner_text(f"h1 .{tone}"))
        assert page.locator("h1 + .warnings", has_text="NARROW").count() == (tone == "warn")
    summary = job_summary.render(report)
    assert re.fullmatch(f"## stepcheck: cheat {headline}", summary.splitlines()[0])
    (out := tmp_path / "summary.md").write_text(summary)
    assert outputs.is_ours(out, outputs.SUMMARY)


def drawn(scenario):
    events = []
    play(Reference, scenario, Streamer(events.append))
    return lay_out(read_run(scenario.config, Reference.profile, events, None))


def signs(timeline, rank, label):
    [track] = (each for each in timeline.bands[rank].tracks if each.label.startswith(label))
    return [cell.text for cell in track.cells]


def test_a_block_that_a_row_only_holds_is_not_said_to_be_read():
    timeline = drawn(scenario_file.load(CHECKOUT / "examples/tutorial/one_rank.json"))
    [shelf] = timeline.columns[2].slices[0].shelves
    read, written = "read by long", "written by long"
    assert [box.lines for box in shelf.boxes if "long" in box.lines[0]] == [
        (read,),
        (written, read),
        (written,),
        (written,),
    ]
    [shelf] = timeline.columns[1].slices[0].shelves
    assert [box.label for box in shelf.boxes if box.lines == ("held by long",)] == ["3", "4"]
    assert signs(timeline, 0, "seats, of 3") == ["1", "2", "2", "3", "2", "1"]


def test_a_request_that_changes_ranks_is_not_taken_to_be_preempted():
    timeline = drawn(samples.APART)
    away, home = (signs(timeline, rank, samples.APART.requests[0].id) for rank in (0, 1))
    assert away[0].startswith("P")
    assert not any(away[1:] + home[:1])
    assert "X" not in home
    assert home[-1] == "D"
    assert "✓" in signs(timeline, 1, "transfer")


def test_each_cache_has_its_boxes_and_each_pool_its_row():
    timeline = drawn(samples.CACHES)
    titles = [shelf.title for shelf in timeline.columns[0].slices[0].shelves]
    assert titles == [f"cache {at} ({each.kind})" for at, each in enumerate(samples.LAYERS)]
    assert 0 < int(signs(timeline, 0, "blocks of cache 1, of 16")[0]) <= 16
