"""No rule, and no clause, is added without a test."""

from importlib import import_module
from pathlib import Path

import pytest

from stepcheck_spec.features.catalogue import AMENDED_RULES
from stepcheck_spec.rules.catalogue import RULES
from tests.spec.rules.cases import BROKEN, EXERCISED


@pytest.fixture(autouse=True)
def all_cases():
    for path in Path(__file__).parent.glob("test_*.py"):
        import_module(f"{__package__}.{path.stem}")


def test_every_clause_is_broken_by_some_test():
    rules = *RULES.values(), *AMENDED_RULES
    assert {(rule.id, clause) for rule in rules for clause in rule.clauses} == BROKEN


def test_every_rule_is_seen_exercised_and_not():
    assert set(RULES) == EXERCISED
