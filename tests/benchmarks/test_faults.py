"""Each fault in the catalogue is a real one, and the baseline draws valid scenarios."""

import sys
from pathlib import Path
from random import Random

import pytest

from benchmarks.faults import CATALOGUE
from benchmarks.faults.bases import Opaque, Uncounted
from benchmarks.faults.notation import CACHE, MINIMAL
from benchmarks.faults.patch import Edit, edited, patched_engine, source_of
from benchmarks.uniform import DRAWN, uniform
from examples.minimal_engine import MinimalEngine
from stepcheck.engines.target import Target
from stepcheck.run.runner import play
from stepcheck_adapters.reference import PhasedReference, Reference
from stepcheck_spec.rules.catalogue import RULES

each_fault = pytest.mark.parametrize("fault", CATALOGUE, ids=lambda fault: fault.name)


@each_fault
def test_the_witness_breaks_one_of_the_faults_rules(fault):
    violation = play(fault.engine(), fault.witness).violation
    assert violation is not None
    assert violation.rule in fault.rules, violation


@each_fault
def test_the_witness_conforms_without_the_fault(fault):
    assert Target("base", fault.base).objection(fault.witness) is None
    assert play(fault.base, fault.witness).violation is None


def test_every_rule_is_broken_by_some_witness():
    charged = {play(fault.engine(), fault.witness).violation.rule for fault in CATALOGUE}
    assert charged == set(RULES) == {rule for fault in CATALOGUE for rule in fault.rules}


def test_names_are_unique_and_a_third_is_held_out():
    assert len({fault.name for fault in CATALOGUE}) == len(CATALOGUE)
    assert sum(fault.held_out for fault in CATALOGUE) == len(CATALOGUE) // 3


def test_a_fault_can_be_named_as_an_engine():
    fault = CATALOGUE[0]
    assert Target.named(f"benchmarks.faults:{fault.name}", Path.cwd()).engine is fault.engine()


def test_a_copy_leaves_the_real_modules_alone():
    before = dict(sys.modules)
    assert not issubclass(patched_engine(Reference, {CACHE: source_of(CACHE)}), Reference)
    assert all(sys.modules[name] is module for name, module in before.items())


@pytest.mark.parametrize("old", ["no such text", "self"])
def test_an_edit_must_match_exactly_once(old):
    with pytest.raises(ValueError, match="must occur once"):
        edited([Edit(CACHE, old, "")])


def test_an_edit_must_reach_the_engine():
    with pytest.raises(ValueError, match="not built from"):
        patched_engine(Reference, {MINIMAL: ""})


@pytest.mark.parametrize("base", [Reference, PhasedReference, MinimalEngine, Uncounted, Opaque])
def test_uniform_uses_the_declared_features_that_it_knows_and_no_others(base):
    target, random, used = Target("base", base), Random(0), set()
    for _ in range(30):
        scenario = uniform(target, random)
        assert target.objection(scenario) is None
        assert play(base, scenario).violation is None
        used |= target.features_of(scenario)
    assert used == base.profile.features & DRAWN
