"""Faults in the reference's encoder."""

from benchmarks.faults.notation import ENCODER, case, shows
from benchmarks.faults.patch import Edit, Fault
from stepcheck_adapters.reference import Reference

FAULTS = (
    Fault(
        "half_read_item_is_evicted",
        "An encoding may be evicted while a request is part way through it.",
        Reference,
        [Edit(ENCODER, "item.id in self._held and item.is_cut_at(state.computed)", "False")],
        {"encode-once"},
        case(
            shows(z=1, y=3),
            shows(x=2),
            budget=2,
            chunked_prefill=True,
            encoder_budget=3,
            encoder_cache=3,
        ),
    ),
    Fault(
        "encoder_budget_per_request",
        "Each request of a batch gets the encoder's whole budget.",
        Reference,
        [Edit(ENCODER, "sum(self._held[id] for id in self.encodes)", "0")],
        {"token-budget"},
        case(shows(x=2), shows(y=2), encoder_budget=3),
    ),
    Fault(
        "reset_keeps_encodings",
        "Encodings outlive a reset.",
        Reference,
        [Edit(ENCODER, "self._stale = True", "pass")],
        {"kv-integrity"},
        case(shows(x=2), shows(x=2, at=3), resets=(2,), prefix_cache=True),
    ),
    Fault(
        "whole_item_is_cut",
        "A chunk may stop within an item that must stay whole.",
        Reference,
        [Edit(ENCODER, "config.whole_items and item.is_cut_at(end)", "False")],
        {"batch-shape"},
        case(shows(x=2, y=2), budget=3, chunked_prefill=True, whole_items=True),
    ),
)
