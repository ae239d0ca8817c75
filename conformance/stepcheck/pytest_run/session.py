"""The suite's part in one pytest process, be it alone, an xdist worker or their controller.

pytest's own exit status only knows the tests that it ran, and `-k`, `--lf` or `testpaths` can leave
out the one that would fail. So at the end this corrects it from what the search found, or did not.
"""

import os
import pickle
import sys
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pytest

from stepcheck.engines.identity import Identity
from stepcheck.engines.project_rules import listed_rules
from stepcheck.engines.target import Target
from stepcheck.failures import baseline
from stepcheck.failures.saved import failures_in
from stepcheck.files.errors import InputError, printable
from stepcheck.files.json_file import blaming
from stepcheck.pytest_run import spread
from stepcheck.pytest_run.items import rule_tests
from stepcheck.pytest_run.places import Places
from stepcheck.pytest_run.progress import Progress
from stepcheck.report import folder as report_files
from stepcheck.report import terminal as verdict_table
from stepcheck.report.notes import shown
from stepcheck.report.verdicts import Report
from stepcheck.search.budget import Worker
from stepcheck.search.pipeline import run_suite
from stepcheck.search.results import Results
from stepcheck.search.settings import Settings
from stepcheck.search.shared_jobs import SharedJobs
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.rules.catalogue import RULES

_OUR_PACKAGE = Path(__file__).parents[1]
_NO_VERDICT = "no verdict, because of the set-up error"
_NEVER_RAN = (
    "An engine was named, but none of the suite's tests ran, so it was NOT CHECKED. Give pytest "
    "the folder with `from stepcheck.suite import *`, or `--pyargs stepcheck`, and deselect fewer "
    "tests."
)
_PART = "stepcheck_part"
_LOOKS_GREEN = pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED


class Session:
    def __init__(self, config: pytest.Config, path_at_start: list[str]) -> None:
        self._config = config
        self._path_at_start = path_at_start
        self._worker = getattr(config, "workerinput", None)
        self._folder = Path(config.option.stepcheck_report)
        self._began = time.time()
        self._suites: list[Path] = []
        self._runs: dict[str, tuple[Results, Settings]] = {}
        """One for each part. Workers that share a folder share their jobs, and so their results."""
        self._parts = 0
        """How many workers the controller has given a part of their own."""
        self._fault: str | None = None
        self._report: Report | None = None
        self._last_words: list[str] = []

    def rule_tests(self, module: pytest.Collector) -> list[pytest.Item]:
        if module.path.parent != _OUR_PACKAGE:
            self._suites.append(module.path.parent)
        self._restore_the_path()
        report_files.clear(self._folder)  # A project's rules are the first of its code to run.
        try:
            rules = listed_rules(*self._places().projects())
        except (InputError, AdapterError):
            rules = ()  # The search meets the same fault, and reports it once.
        return rule_tests(module, [rule.id for rule in rules])

    def brief(self, worker_input: dict[str, Any]) -> None:
        """On the controller, tell a worker that may be on another machine what its part is."""
        if not spread.is_spread(self._config.option.tx):
            return
        try:
            settings = self._settings()
            if settings.accept:
                raise InputError("a baseline is written on one machine: use -n in place of --tx")
        except InputError as error:
            raise pytest.UsageError(f"stepcheck set-up error: {error}") from error
        worker_input[_PART] = self._parts, spread.pack(settings)
        self._parts += 1

    def play_own_part(self) -> None:
        if self._worker and _PART in self._worker:
            place, files = self._worker[_PART]
            worker = Worker(self._worker["workerid"], self._worker["workercount"], place)
            with TemporaryDirectory() as folder:
                self._search(SharedJobs(Path(folder, "jobs")), worker, files)

    def search(self, temporary: Path) -> Report:
        """Run every search. A set-up fault is one error, however many tests and workers meet it."""
        folder, worker = temporary / "stepcheck", Worker()
        if self._worker:
            folder = temporary.parent / f"stepcheck-{self._worker['testrunuid']}"
            worker = Worker(self._worker["workerid"], self._worker["workercount"])
        shared = SharedJobs(folder)
        if not (self._runs or self._fault):
            self._search(shared, worker, None)
        if self._runs:
            return Report(*next(iter(self._runs.values())))
        if shared.once("fault", os.getpid) == os.getpid():
            pytest.fail(self._fault or "", pytrace=False)
        pytest.skip(_NO_VERDICT)

    def skip_after_fault(self) -> None:
        if self._fault:
            pytest.skip(_NO_VERDICT)

    def hear_from_worker(self, message: bytes) -> None:
        runs, fault = pickle.loads(message)
        self._runs |= runs
        self._fault = self._fault or fault

    def finish(self, session: pytest.Session) -> None:
        if self._worker:
            output = self._config.workeroutput  # type: ignore[attr-defined]
            output["stepcheck"] = pickle.dumps((self._runs, self._fault))
        elif self._fault or 0 < len(self._runs) < self._parts:
            if self._parts:
                self._last_words = [
                    self._fault or "A worker was lost, with its part of the search."
                ]
            report_files.clear(self._folder)
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self._runs:
            self._report = self._merged()
            report_files.write(self._report)
            if (failures := self._report.failures()) and session.exitstatus in _LOOKS_GREEN:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
                self._last_words = [
                    "The run FAILS, under tests that were not selected or saw only a part:"
                ]
                self._last_words += failures.values()
        elif session.exitstatus == pytest.ExitCode.INTERRUPTED:
            self._last_words = self._found_so_far() if session.testscollected else []
        elif session.exitstatus in _LOOKS_GREEN and self._was_asked_to_run():
            report_files.clear(self._folder)
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
            self._last_words = [_NEVER_RAN]

    def summarise(self, terminal: pytest.TerminalReporter) -> None:
        if self._report:
            terminal.section(printable(f"stepcheck: {self._report.results.engine}"))
            width = self._config.get_terminal_writer().fullwidth
            terminal.line(verdict_table.render(self._report, width, terminal.hasmarkup))
        if self._last_words:
            terminal.section("stepcheck", red=True)
            terminal.line(printable("\n".join(self._last_words)))

    def _search(self, shared: SharedJobs, worker: Worker, files: dict[str, bytes] | None) -> None:
        """With `files`, it reads those and no others, and writes into its own folder."""
        settings = Settings()
        self._restore_the_path()
        try:
            settings = self._settings()
            if files is not None:
                settings = spread.unpack(files, settings, shared.folder)
            with warnings.catch_warnings(action="default"):
                results = self._run(settings, shared, worker)
        except (InputError, AdapterError) as error:
            self._fault = shown(f"stepcheck set-up error: {error}", settings)
            return
        self._runs[f"part {worker.place}"] = results, settings
        if files is None:
            shared.once("report", partial(report_files.write, Report(results, settings)))

    def _run(self, settings: Settings, shared: SharedJobs, worker: Worker) -> Results:
        places = self._places()
        identity, projects = places.identity, places.projects()
        rules = {*RULES, *(rule.id for rule in listed_rules(*projects))}
        with blaming(f"cannot write to {settings.folder}"):
            shared.once("claim", partial(report_files.claim, settings.folder, rules))
        target = Target.named(identity.name, identity.start, identity.python, projects)
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        uncaptured = capture.global_and_fixture_disabled if capture else nullcontext
        progress = Progress(settings, shared, worker.name, uncaptured)
        try:
            return run_suite(target, settings, shared, worker, progress)
        finally:
            progress.clear()

    def _settings(self) -> Settings:
        option, places = self._config.option, self._places()
        if not places.identity.name:
            raise InputError(
                "name the engine to check, with --engine=NAME or the ini setting stepcheck_engine"
            )
        home, folder = places.home_and_baseline()
        if option.stepcheck_baseline:
            folder = Path(option.stepcheck_baseline)
            is_sent = self._worker and _PART in self._worker
            if not (option.stepcheck_accept or is_sent or (folder / baseline.INDEX).exists()):
                raise InputError(f"there is no {folder / baseline.INDEX}")
        focus = tuple(" ".join(option.stepcheck_focus).replace(",", " ").split())
        if focus and option.stepcheck_accept:
            raise InputError("a focused run checks too little to write a baseline")
        return Settings(
            focus=focus,
            seed=option.stepcheck_seed,
            scenarios=option.stepcheck_scenarios,
            seconds=option.stepcheck_time,
            corpus=not option.stepcheck_no_corpus,
            strict=option.stepcheck_strict,
            model=option.stepcheck_model,
            identity=places.identity,
            base=option.stepcheck_base or None,
            folder=self._folder,
            home=home,
            baseline=folder,
            accept=option.stepcheck_accept,
        )

    def _places(self) -> Places:
        """A flag's name starts in the working directory, and the ini setting's at its file."""
        config, flag = self._config, self._config.option.stepcheck_engine
        start = Path.cwd() if flag else config.rootpath
        name = flag or config.getini("stepcheck_engine")
        identity = Identity(name, start, config.option.stepcheck_python)
        return Places(identity, config.rootpath, self._suites)

    def _restore_the_path(self) -> None:
        """To collect `--pyargs stepcheck`, pytest puts our site-packages ahead of PYTHONPATH."""
        ours = str(_OUR_PACKAGE.parent)
        if ours in self._path_at_start:
            while sys.path.count(ours) > self._path_at_start.count(ours):
                sys.path.remove(ours)

    def _was_asked_to_run(self) -> bool:
        option = self._config.option
        looks_only = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test")
        return bool(option.stepcheck_engine) and not any(
            getattr(option, each, 0) for each in looks_only
        )

    def _merged(self) -> Report:
        """A rule's test ran on one machine, and another machine may have broken the rule."""
        (first, settings), *others = self._runs.values()
        for other, _ in others:
            first.totals.add(other.totals)
        if self._parts:
            settings = self._settings()
            report_files.claim(settings.folder, RULES)
            first = spread.brought_home(first, settings)
        return Report(first, settings)

    def _found_so_far(self) -> list[str]:
        found = [
            f"{path}: {scenario.note}"
            for path, scenario, _ in failures_in(self._folder)
            if path.stat().st_mtime >= int(self._began)
        ]
        if not found:
            return ["Interrupted, so there is no verdict. No new failure had been found."]
        return [
            "Interrupted. These failures were found and saved, and the next run plays them:",
            *found,
        ]
