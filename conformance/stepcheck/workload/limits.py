"""The config under which an engine gets a workload.

What the user sets comes first, then the engine's own defaults, and then ours, which fit the file.
"""

from collections.abc import Mapping
from typing import Any

from attrs import fields_dict

from stepcheck.engines.overrides import Override
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError
from stepcheck.scenarios.differences import config_changes
from stepcheck.scenarios.scenario_file import CONFIG_LIMITS
from stepcheck.workload.traffic import Workload
from stepcheck_spec.fields import switches
from stepcheck_spec.records import Config, Feature

BUDGET, SEATS, BLOCK_SIZE, POOL_TOKENS = 8192, 256, 16, 2**19
_FIELDS = fields_dict(Config).keys()


def configure(
    override: Override, workload: Workload, flags: Mapping[str, Any], may_fit: bool
) -> tuple[Config, list[str]]:
    """The config, and what the engine's `fit` changed."""
    target = override.target
    asked = {name: value for name, value in flags.items() if value is not None}
    longest = int(workload.sizes.max())
    for reserve in (1.02, 2.5):  # Some engines serve less than they are configured for.
        wanted = override.applied_to(
            _with_defaults(override, workload, asked, longest * reserve + 64)
        )
        config = target.fit(wanted)
        if target.largest_request(config) >= longest:
            break
    changes = list(config_changes(wanted, config))
    set_by_user = {*asked, *override.fields}
    if not may_fit and any(getattr(config, name) != getattr(wanted, name) for name in set_by_user):
        raise InputError(
            f"{override.label} cannot take these limits: it changes {'; '.join(changes)} "
            "(--fit accepts that)"
        )
    largest = target.largest_request(config)
    if largest < longest and not (target.has(Feature.OVERSIZE) and largest > 1):
        raise InputError(
            f"{workload.path}, line {workload.lines[workload.sizes.argmax()]}: this request has "
            f"{longest:,} tokens, and under these limits {override.label} takes at most {largest:,}"
        )
    return config, changes


def _own_defaults(target: Target) -> dict[str, Any]:
    """A profile may inherit a default for a feature or an option that it has dropped."""
    defaults, declared = target.profile.defaults, target.profile.options
    lacking = {each.name for each in switches(Config) if not target.has(each.feature)}
    fields = {name: defaults[name] for name in (defaults.keys() - lacking) & _FIELDS}
    options = {name: defaults[key] for name in declared if (key := f"options.{name}") in defaults}
    return fields | {"options": options}


def _with_defaults(
    override: Override, workload: Workload, asked: Mapping[str, Any], room: float
) -> dict[str, Any]:
    has = override.target.has
    config = {
        "max_batch_requests": SEATS,
        "block_size": BLOCK_SIZE,
        "max_model_len": min(
            max(2048, 1 << int(room).bit_length()), CONFIG_LIMITS["max_model_len"]
        ),
        "chunked_prefill": has(Feature.CHUNKED_PREFILL),
        "prefix_cache": workload.shares and has(Feature.PREFIX_CACHE),
        **_own_defaults(override.target),
        **asked,
    }
    sizes = override.applied_to({"max_batch_tokens": 1, "num_blocks": 1, **config})
    whole_prompt = 0 if sizes.chunked_prefill else sizes.max_model_len
    pool = max(POOL_TOKENS, 2 * sizes.max_model_len) // sizes.block_size
    return {"max_batch_tokens": max(BUDGET, whole_prompt), "num_blocks": pool, **config}
