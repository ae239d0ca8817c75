"""The pytest plugin. Every pytest run of an environment loads it, so it imports next to nothing."""

import math
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from stepcheck.pytest_run.session import Session
    from stepcheck.report.verdicts import Report

_SESSION = pytest.StashKey["Session"]()
_PATH_AT_START = pytest.StashKey[list[str]]()


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def reason(text: str) -> str:
    if not text.strip():
        raise ValueError(text)
    return text


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("stepcheck", "conformance of an LLM scheduler").addoption
    add(
        "--stepcheck-engine",
        metavar="NAME",
        help="The engine to check: a name, module:Class, file.py:Class or exec:COMMAND. "
        "Or use --engine.",
    )
    add("--stepcheck-python", metavar="PATH", help="Run the adapter in this interpreter.")
    add("--stepcheck-seed", metavar="N", type=int, default=0, help="Seeds the search (default 0).")
    add(
        "--stepcheck-scenarios",
        metavar="N",
        type=positive,
        default=3200,
        help="How many scenarios to generate (default 3200).",
    )
    add(
        "--stepcheck-time",
        metavar="SECONDS",
        type=positive,
        help="Search for this long, not for a fixed number of scenarios. Shrinking is extra.",
    )
    add(
        "--stepcheck-focus",
        metavar="NAMES",
        action="append",
        default=[],
        help="Spend the run on these features, rules and options, such as drafts,watermark=0.1.",
    )
    add("--stepcheck-no-corpus", action="store_true", help="Play generated scenarios only.")
    add("--stepcheck-strict", action="store_true", help="Fail a rule that was not exercised.")
    add(
        "--stepcheck-model",
        action="store_true",
        help="Also run the batches on a tiny real model, and check its logits. Needs torch.",
    )
    add(
        "--stepcheck-report",
        metavar="DIR",
        default=".stepcheck",
        help="Where report.json and the failing scenarios go (default .stepcheck).",
    )
    add(
        "--stepcheck-accept",
        metavar="REASON",
        type=reason,
        help="Write this run's failures into the baseline, with this reason, and drop fixed ones.",
    )
    add(
        "--stepcheck-baseline",
        metavar="DIR",
        help="The baseline's folder (default conformance/baseline/ENGINE, if there is one).",
    )
    add(
        "--stepcheck-base",
        metavar="REVISION",
        help="A git ref, an interpreter or an engine: what conforms there must conform here.",
    )
    parser.addini("stepcheck_engine", "The engine to check when --engine is not given.")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    """Registering `--engine` would break a project that has its own, so take it if unclaimed."""
    yield
    flags = [at for at, arg in enumerate(args) if arg.partition("=")[0] == "--engine"]
    if not flags:
        return
    known, unknown = parser.parse_known_and_unknown_args(args)
    # argparse takes an unknown flag for a path if its value has a space, as a command does.
    if args[flags[0]] in (*unknown, *known.file_or_dir):
        for at in flags:
            args[at] = args[at].replace("--engine", "--stepcheck-engine", 1)


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_PATH_AT_START] = list(sys.path)
    if config.option.stepcheck_engine:  # The suite must then run, even if nothing collects it.
        _session(config)


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> list[pytest.Item] | None:
    if name == "STEPCHECK_RULES":
        return _session(collector.config).rule_tests(collector)
    return None


@pytest.fixture(scope="session")
def stepcheck_report(
    pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> "Report":
    """The verdicts. The first test to ask for them runs every search."""
    return _session(pytestconfig).search(tmp_path_factory.getbasetemp())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if _SESSION in item.config.stash and "stepcheck_report" in getattr(item, "fixturenames", ()):
        _session(item.config).skip_after_fault()
    yield


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    if node.config.option.stepcheck_engine or node.config.getini("stepcheck_engine"):
        _session(node.config).brief(node.workerinput)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """A worker on another machine owes its part of the search, even if it is sent no test."""
    if any("stepcheck_report" in getattr(item, "fixturenames", ()) for item in session.items):
        _session(session.config).play_own_part()
    return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if message := getattr(node, "workeroutput", {}).get("stepcheck"):
        _session(node.config).hear_from_worker(message)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    if _SESSION in session.config.stash:
        _session(session.config).finish(session)


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if _SESSION in config.stash:
        _session(config).summarise(terminalreporter)


def _session(config: pytest.Config) -> "Session":
    from stepcheck.pytest_run.session import Session

    if _SESSION not in config.stash:
        config.stash[_SESSION] = Session(config, config.stash[_PATH_AT_START])
    return config.stash[_SESSION]
