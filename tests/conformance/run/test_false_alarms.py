"""Correct engines whose habits once got them accused."""

import resource
import sys

import pytest

BRIEF = "--stepcheck-scenarios=60", "--stepcheck-no-corpus"
ELSEWHERE = f"--stepcheck-python={sys.executable}"


@pytest.mark.parametrize("flags", [[], [ELSEWHERE]])
def test_a_warning_is_no_crash(project, flags):
    project.engine("""
    import warnings
    warnings.warn("at import", FutureWarning)

    @classmethod
    def fit(cls, config):
        cls.warnings.warn("in fit", FutureWarning)
        return config

    def step(self):
        self.warnings.warn("in a step", FutureWarning)
        return super().step()
    """)
    command = "pytest", "conformance", "--engine=mine.py:Mine", "-Werror", *BRIEF, *flags
    status, output = project.run(*command, PYTHONWARNINGS="error::FutureWarning")
    assert status == 0, output


def test_a_failure_that_only_many_instances_bring_about_is_reported_and_not_charged(project):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    project.engine(f"""
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, {hard}))

    def __init__(self, config, executor):
        super().__init__(config, executor)
        os.pipe()
    """)
    status, output = project.suite("--stepcheck-scenarios=300")
    assert (status, "did not repeat in a new process" in output) == (0, True), output
    assert "Too many open files" in project.report()["not_repeated"][0]["message"]


@pytest.mark.parametrize("flags", [[], [ELSEWHERE]])
def test_threads_that_were_started_at_import_are_there(project, flags):
    project.engine("""
    from concurrent.futures import ThreadPoolExecutor
    profile = evolve(MinimalEngine.profile, timeout=20)
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()

    def step(self):
        return self.pool.submit(super().step).result()
    """)
    status, output = project.suite(*BRIEF, *flags)
    assert status == 0, output
