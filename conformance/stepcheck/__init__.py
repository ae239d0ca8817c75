"""Everything that an adapter, a rule or a property test needs.

The names load on first use, because pytest imports this package in every run of an environment.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepcheck.checking import check as check
    from stepcheck.checking import load_scenario as load_scenario
    from stepcheck.files.errors import InputError as InputError
    from stepcheck.scenarios.shapes import Shape as Shape
    from stepcheck_adapters.lockstep import Lockstep as Lockstep
    from stepcheck_spec.cache_records import Cache as Cache
    from stepcheck_spec.cache_records import State as State
    from stepcheck_spec.cache_records import Table as Table
    from stepcheck_spec.engine import Engine as Engine
    from stepcheck_spec.engine import Executor as Executor
    from stepcheck_spec.errors import AdapterError as AdapterError
    from stepcheck_spec.media_records import Item as Item
    from stepcheck_spec.profile import Known as Known
    from stepcheck_spec.profile import Profile as Profile
    from stepcheck_spec.records import Batch as Batch
    from stepcheck_spec.records import Config as Config
    from stepcheck_spec.records import Counters as Counters
    from stepcheck_spec.records import Exclusion as Exclusion
    from stepcheck_spec.records import Feature as Feature
    from stepcheck_spec.records import Finish as Finish
    from stepcheck_spec.records import Kind as Kind
    from stepcheck_spec.records import Output as Output
    from stepcheck_spec.records import Request as Request
    from stepcheck_spec.records import Row as Row
    from stepcheck_spec.records import Sampled as Sampled
    from stepcheck_spec.records import Step as Step
    from stepcheck_spec.records import Transfer as Transfer
    from stepcheck_spec.records import Vote as Vote
    from stepcheck_spec.rules.own import Rule as Rule
    from stepcheck_spec.scenario import Scenario as Scenario
    from stepcheck_spec.scenario import ScriptedRequest as ScriptedRequest
else:
    _HOMES = {
        "stepcheck.checking": "check load_scenario",
        "stepcheck.files.errors": "InputError",
        "stepcheck_adapters.lockstep": "Lockstep",
        "stepcheck.scenarios.shapes": "Shape",
        "stepcheck_spec.cache_records": "Cache State Table",
        "stepcheck_spec.engine": "Engine Executor",
        "stepcheck_spec.errors": "AdapterError",
        "stepcheck_spec.media_records": "Item",
        "stepcheck_spec.rules.own": "Rule",
        "stepcheck_spec.profile": "Known Profile",
        "stepcheck_spec.records": (
            "Batch Config Counters Exclusion Feature Finish Kind Output Request Row Sampled Step "
            "Transfer Vote"
        ),
        "stepcheck_spec.scenario": "Scenario ScriptedRequest",
    }
    _HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
    # An adapter may say `import *` in an interpreter that has neither pytest nor Hypothesis.
    __all__ = sorted(name for name, home in _HOME_OF.items() if home != "stepcheck.checking")

    def __getattr__(name):
        if name not in _HOME_OF:
            raise AttributeError(f"module 'stepcheck' has no attribute {name!r}")
        return getattr(import_module(_HOME_OF[name]), name)

    def __dir__():
        return sorted(_HOME_OF)
