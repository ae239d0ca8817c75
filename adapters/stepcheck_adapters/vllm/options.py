"""The options that the search varies, each with its values, as far as the release has them."""

from vllm.config import SchedulerConfig

from stepcheck_adapters.vllm.layers import HAS_SEVERAL_CACHES
from stepcheck_adapters.vllm.releases import keywords
from stepcheck_spec.records import Scalar

Options = dict[str, tuple[Scalar, ...]]

_OF_THE_CLIENT: Options = {
    "abort_during_forward": (False, True),
    "arrive_during_forward": (False, False, True),
    "arrival_ties": (False, True),
    "reset_running_requests": (False, True),
    "multiprocessing": (True, False),
}
"""How the adapter calls vLLM."""

OF_THE_RANKS: Options = {
    "wave_message_delay": (0, 1, 3, 40),
    "max_cudagraph_capture_size": (0, 4, 64),
    "dbo_token_threshold": (0, 2, 4),
}
"""How data-parallel ranks hear of each other, and what they have to agree on."""

_OF_THE_SCHEDULER: Options = {
    "long_prefill_token_threshold": (0, 2, 1, 3, 4, 8, 16),
    "long_prefill_token_threshold_adaptive": (False, True),
    "scheduler_reserve_full_isl": (True, False),
    "watermark": (0.0, 0.1, 0.3),
    "cache_aware_admission_window": (0, 2, 8),
    "prefill_schedule_interval": (1, 2, 4),
}

OF_THE_CACHES: Options = {
    "retention": (0, None, 1, 2),
    "match_unit": (0, 1, 2, 4),
    "shared_checkpoint": (False, True),
    "checkpoint": (0, 1, 2, -1),
}
"""Which windows and states are kept for later hits."""

_OF_THE_ADAPTER = _OF_THE_CLIENT | OF_THE_RANKS | (OF_THE_CACHES if HAS_SEVERAL_CACHES else {})
"""An option that has the name of a field of `SchedulerConfig` sets it, be it a subclass's."""

OPTIONS = _OF_THE_ADAPTER | {
    name: values for name, values in _OF_THE_SCHEDULER.items() if name in keywords(SchedulerConfig)
}
