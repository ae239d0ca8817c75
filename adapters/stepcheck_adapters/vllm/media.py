"""Media in vLLM: the model's limits, the front end's check, and the model runner's encoder cache.

There is no processor, so an item arrives as it would leave one. The scheduler's budget comes from
vLLM's own function, and the runner's own method picks what to encode from its own `EncoderCache`.
"""

from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from attrs import evolve
from vllm.config import ModelConfig, MultiModalConfig, VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import compute_mm_encoder_budget
from vllm.v1.core.sched import scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.input_processor import InputProcessor

from stepcheck_adapters.vllm.layers import HAS_SEVERAL_CACHES
from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.records import Batch, Config, Request, Row

HAS_MEDIA = HAS_SEVERAL_CACHES
"""The adapter speaks the encoder's terms as they are from 0.35."""

_UNLIMITED = 1 << 30


def fit_encoder(config: Config) -> Config:
    """vLLM's budget is the token budget, or the model's largest item, which its cache holds too."""
    if not (config.encoder_budget or config.encoder_cache or config.whole_items):
        return config
    tokens = config.max_batch_tokens
    budget = tokens if config.whole_items else max(config.encoder_budget, tokens)
    room = config.encoder_cache or budget
    room = max(room, budget) if budget > tokens else room
    return evolve(config, encoder_budget=budget, encoder_cache=room)


def make_multimodal(made: VllmConfig, config: Config) -> None:
    """Any request may have items. This comes after validation, so that no processor is loaded."""
    made.scheduler_config.encoder_cache_size = config.encoder_cache or _UNLIMITED
    made.scheduler_config.disable_chunked_mm_input = config.whole_items
    made.model_config.largest_item = min(config.encoder_budget, config.encoder_cache) or _UNLIMITED
    made.model_config.multimodal_config = _no_processor_cache()
    kinds = {each.kind is CacheKind.STATE for each in config.caches}
    made.model_config.__class__ = _multimodal(is_hybrid=len(kinds) > 1)


@cache
def _no_processor_cache() -> MultiModalConfig:
    return MultiModalConfig(mm_processor_cache_gb=0)


@cache
def _multimodal(is_hybrid: bool) -> type:
    def budget(made: VllmConfig, registry: object) -> SimpleNamespace:
        largest = {"image": made.model_config.largest_item}
        tokens, room = compute_mm_encoder_budget(made.scheduler_config, largest)
        return SimpleNamespace(encoder_compute_budget=tokens, encoder_cache_size=room)

    scheduler.MultiModalBudget = budget
    facts = {"supports_multimodal_inputs": True, "is_hybrid": is_hybrid}
    return type(ModelConfig.__name__, (ModelConfig,), facts)


def features_of(request: Request) -> list[MultiModalFeatureSpec] | None:
    features = []
    for item in request.media:
        embeds = (
            torch.tensor([at not in item.gaps for at in range(item.length)]) if item.gaps else None
        )
        place = PlaceholderRange(item.offset, item.length, embeds)
        data = {"size": item.size}
        features.append(
            MultiModalFeatureSpec(
                data=data, modality="image", identifier=item.id, mm_position=place
            )
        )
    return features or None


def refuses_items(request: Request, made: VllmConfig) -> bool:
    """By the front end's own check."""
    if not (features := features_of(request)):
        return False
    limits = scheduler.MultiModalBudget(made, None)
    front_end = SimpleNamespace(
        _validate_prompt_len=lambda length, kind: None,
        renderer=SimpleNamespace(validate_token_ids=lambda ids: None),
        vllm_config=made,
        scheduler_config=made.scheduler_config,
        mm_encoder_cache_size=limits.encoder_cache_size,
        mm_encoder_budget=limits.encoder_compute_budget,
    )
    prompt = {
        "type": "multimodal",
        "prompt_token_ids": list(request.prompt),
        "mm_placeholders": {"image": [feature.mm_position for feature in features]},
        "mm_hashes": {"image": [feature.identifier for feature in features]},
    }
    try:
        InputProcessor._validate_model_input(front_end, prompt, "decoder")
    except import_module("vllm.exceptions").VLLMValidationError:
        return True
    return False


class Encodings:
    """The runner's side. It follows a plan in the runner's order: finish, free, add, update."""

    def __init__(self, config: Config) -> None:
        self.encoder_cache = import_module("vllm.v1.worker.gpu.mm.encoder_cache").EncoderCache()
        self._has_a_drafter = any(each.lookahead for each in config.caches)
        self._drops: list[str] = []

    def follow(self, plan: SchedulerOutput) -> None:
        for id in {*plan.finished_req_ids, *(plan.preempted_req_ids or ())}:
            self.encoder_cache.remove_request(id)
        for id in plan.free_encoder_mm_hashes:
            self.encoder_cache.free_encoder_cache(id)
            self._drops.append(id)
        for new in plan.scheduled_new_reqs:
            self.encoder_cache.add_request(new.req_id, new.mm_features)
        for id, updates in plan.encoder_input_updates.items():
            self.encoder_cache.update_encoder_inputs(id, updates)

    def reset(self) -> None:
        self._drops += self.encoder_cache.encoder_outputs
        self.encoder_cache.reset_encoder_cache()

    def before(self, batch: Batch, plan: SchedulerOutput | None) -> Batch:
        """Run the encoder, and add its part to the batch."""
        held = self.encoder_cache.encoder_outputs
        scheduled = plan.scheduled_encoder_inputs if plan else {}
        if not (scheduled or self._drops or self._has_a_drafter):
            return batch
        encodes = _runner().prepare_mm_inputs(self, scheduled)[0] if scheduled else []
        held |= dict.fromkeys(encodes)
        drops, self._drops = self._drops, []
        rows = [evolve(row, lookahead=self._lookahead(row)) for row in batch.rows]
        return evolve(batch, rows=rows, drops=drops, encodes=encodes)

    def _lookahead(self, row: Row) -> int:
        """A drafter reads one further, but does without an item that begins there, if it must."""
        end, held = row.start + len(row.tokens), self.encoder_cache.encoder_outputs
        features = self.encoder_cache.mm_features.get(row.request_id, ())
        lacking = any(f.mm_position.offset == end and f.identifier not in held for f in features)
        return int(self._has_a_drafter and not lacking)


@cache
def _runner() -> Any:
    return import_module("vllm.v1.worker.gpu.mm.encoder_runner").EncoderRunner
