from tests.browser import opened
from tests.command import stepcheck
from tests.conformance.explain.engines import write_scenario
from tests.project import Project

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
        assert page.locator(".lane th").all_inner_texts() == ["Rank 0", "Rank 1"]
        assert sorted(page.locator(".grid th[title]").all_text_contents()) == sorted(HOSTILE)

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
        assert "fails request-limit" in page.locator("h1").inner_text()
        assert "pass" in page.locator("#verdicts tr", has_text="kv-integrity").inner_text()
        assert page.locator("thead .broken.selected").count() == 1
        assert "request-limit broken: a batch has 2 rows" in page.locator(".detail").inner_text()
