"""The suite's part in one pytest process, be it alone, an xdist worker or their controller."""

import os
import pickle
import socket
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

from stepcheck.engines.target import Target
from stepcheck.files import pyproject
from stepcheck.files.errors import InputError, printable
from stepcheck.pytest_run.items import rule_tests
from stepcheck.pytest_run.progress import Progress
from stepcheck.report import folder as report_files
from stepcheck.report import terminal as verdict_table
from stepcheck.report.verdicts import Report
from stepcheck.search.budget import Worker
from stepcheck.search.pipeline import run_suite
from stepcheck.search.results import Results
from stepcheck.search.settings import Settings
from stepcheck.search.shared_jobs import SharedJobs
from stepcheck_spec.errors import AdapterError

_NO_VERDICT = "no verdict, because of the set-up error"


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._worker = getattr(config, "workerinput", None)
        self._settings = Settings(
            seed=config.option.stepcheck_seed,
            scenarios=config.option.stepcheck_scenarios,
            seconds=config.option.stepcheck_time,
            corpus=not config.option.stepcheck_no_corpus,
            strict=config.option.stepcheck_strict,
            model=config.option.stepcheck_model,
            python=config.option.stepcheck_python,
            folder=Path(config.option.stepcheck_report),
            home=Path(os.path.relpath(self._home())),
            baseline=Path(folder) if (folder := config.option.stepcheck_baseline) else None,
            accept=config.option.stepcheck_accept,
        )
        self._results: dict[str, Results] = {}
        """One for each machine. The workers of a machine share their jobs, and so their results."""
        self._fault: str | None = None
        self._report: Report | None = None

    def rule_tests(self, module: pytest.Collector) -> list[pytest.Item]:
        return rule_tests(module, self._start())

    def search(self, temporary: Path) -> Report:
        """Run every search. A set-up fault is one error, however many tests and workers meet it."""
        folder, worker = temporary / "stepcheck", Worker()
        if self._worker:
            folder = temporary.parent / f"stepcheck-{self._worker['testrunuid']}"
            worker = Worker(self._worker["workerid"], self._worker["workercount"])
        shared = SharedJobs(folder)
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        uncaptured = capture.global_and_fixture_disabled if capture else nullcontext
        progress = Progress(self._settings, shared, worker.name, uncaptured)
        try:
            target = self._target()
            shared.once("prepare", self._prepare_folder)
            results = run_suite(target, self._settings, shared, worker, progress)
        except (InputError, AdapterError) as error:
            self._fault = printable(f"stepcheck set-up error: {error}")
        else:
            self._results[f"{socket.gethostname()}:{folder}"] = results
            verdicts = Report(results, self._settings)
            shared.once("report", partial(report_files.write, verdicts))
            return verdicts
        finally:
            progress.clear()
        if shared.once("fault", os.getpid) == os.getpid():
            pytest.fail(self._fault, pytrace=False)
        pytest.skip(_NO_VERDICT)

    def skip_after_fault(self) -> None:
        if self._fault:
            pytest.skip(_NO_VERDICT)

    def hear_from_worker(self, message: bytes) -> None:
        results, fault = pickle.loads(message)
        self._results |= results
        self._fault = self._fault or fault

    def finish(self, session: pytest.Session) -> None:
        if self._worker:
            output = self._config.workeroutput  # type: ignore[attr-defined]
            output["stepcheck"] = pickle.dumps((self._results, self._fault))
        elif self._fault:
            report_files.clear(self._settings)
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self._results:
            first, *others = self._results.values()
            for other in others:
                first.totals.add(other.totals)
            self._report = Report(first, self._settings)
            report_files.write(self._report)
            # A rule's test ran on one machine, and another machine may have broken the rule.
            if others and self._report.failures():
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def summarise(self, terminal: pytest.TerminalReporter) -> None:
        if self._report:
            terminal.section(printable(f"stepcheck: {self._report.results.engine}"))
            width = self._config.get_terminal_writer().fullwidth
            terminal.line(verdict_table.render(self._report, width, terminal.hasmarkup))

    def _start(self) -> Path:
        """Where relative names start, and the search for a pyproject.toml."""
        return Path.cwd() if self._config.option.stepcheck_engine else self._config.rootpath

    def _home(self) -> Path:
        """A package within a larger repository has its own, though pytest's root is above it."""
        root, file = self._config.rootpath, pyproject.find(self._start())
        if file and file.is_relative_to(root) and file.with_name("conformance").is_dir():
            root = file.parent
        return root / "conformance"

    def _target(self) -> Target:
        config = self._config
        if name := config.option.stepcheck_engine or config.getini("stepcheck_engine"):
            return Target.named(name, self._start(), self._settings.python)
        raise InputError(
            "name the engine to check, with --engine=NAME or the ini setting stepcheck_engine"
        )

    def _prepare_folder(self) -> None:
        try:
            self._settings.folder.mkdir(parents=True, exist_ok=True)
            report_files.clear(self._settings)
            ignore = self._settings.folder / ".gitignore"
            if ignore.parent.name == ".stepcheck" and not ignore.exists():
                ignore.write_text("*\n")
        except OSError as error:
            raise InputError(
                f"cannot write to {self._settings.folder}: {error.strerror}"
            ) from error
