"""Items, through SGLang's own padding, embedding cache and placing of embeddings.

SGLang encodes within the forward pass whatever its cache lacks. Here an item's feature is already
its encoding: for each position, a number for the item and the index. So the embeddings of a batch
say which item the model would see at each position.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers import mm_schedule
from sglang.srt.managers.mm_utils import prepare_mm_inputs
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput

from stepcheck_adapters.rows import KernelError
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Config, Request, Scalar

OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "embedding_cache_size": (None, 0, 2, 6),
    "causal_media_prefix": (False, True),
    "modality": ("image", "audio"),
}

_DTYPE = torch.float64
_TEXT = [0.0, 0.0]
_BYTES_PER_POSITION = len(_TEXT) * _DTYPE.itemsize


def processed(request: Request, config: Config) -> MultimodalProcessorOutput | None:
    """What a model's processor would make of a request's items."""
    if not request.media:
        return None
    modality = Modality[str(config.options.get("modality", "image")).upper()]
    placeholder = request.prompt[request.media[0].positions()[0]]
    return MultimodalProcessorOutput(
        mm_items=[_data(item, modality) for item in request.media],
        im_token_id=placeholder,
        audio_token_id=placeholder,
        causal_media_prefix=bool(config.options.get("causal_media_prefix")),
    )


def runs(item: Item) -> list[list[int]]:
    """Its positions, divided at the gaps."""
    groups = groupby(enumerate(item.positions()), lambda pair: pair[1] - pair[0])
    return [[position for _, position in group] for _, group in groups]


def _data(item: Item, modality: Modality) -> MultimodalDataItem:
    number = 1 + int.from_bytes(blake2b(ascii(item.id).encode(), digest_size=6).digest())
    return MultimodalDataItem(
        modality=modality,
        offsets=[(run[0], run[-1]) for run in runs(item)],
        feature=torch.tensor([(number, at - item.offset) for at in item.positions()], dtype=_DTYPE),
        model_specific_data={"name": item.id},
    )


class _TextEmbedding:
    num_embeddings = 1 << 31

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(tokens), len(_TEXT), dtype=_DTYPE)


class Encoder:
    """One rank's. SGLang has a single embedding cache for a process, which is a rank."""

    def __init__(self, config: Config) -> None:
        self._size = config.options.get("embedding_cache_size")
        self._cache: Any = None
        self._names: dict[Hashable, str] = {}
        """By SGLang's identity, the items that were there at some time in the last pass."""
        self._encoded: list[str] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        """While this rank runs. Its scheduler makes the cache as it starts, in whole megabytes."""
        mm_schedule.embedding_cache = self._cache
        yield
        self._cache = mm_schedule.embedding_cache
        if self._cache is not None and isinstance(self._size, int):
            self._cache.max_size = self._size * _BYTES_PER_POSITION

    def run(self, batch: Any) -> tuple[list[str], list[str]]:
        """The drops since the last pass, and this one's encodes. Placeholders return to the ids."""
        keys = [key if isinstance(key, tuple) else (key,) for key in self._cache.mm_cache]
        held = {identity: self._names[identity] for key in keys for identity in key}
        drops = sorted({*self._names.values()} - {*held.values()})
        self._names, self._encoded = held, []
        if batch.forward_mode.is_extend() and batch.contains_mm_inputs():
            wanted = list(_wanted(batch))
            model = SimpleNamespace(get_input_embeddings=_TextEmbedding)
            encoders = dict.fromkeys(Modality.all(), self._encode)
            embeddings = prepare_mm_inputs(batch.input_ids, batch, model, {}, None, encoders)
            for at, (got, due) in enumerate(zip(embeddings.tolist(), wanted, strict=True)):
                if got != due:
                    raise KernelError(f"token {at} of a batch is embedded as {got}, not {due}")
        return drops, self._encoded

    def _encode(self, items: list[MultimodalDataItem]) -> torch.Tensor:
        self._names |= {item.cache_key: item.name for item in items}
        self._encoded += [item.name for item in items]
        return torch.cat([item.feature for item in items])


def _wanted(batch: Any) -> Iterator[list[float]]:
    """The embedding of each token of a batch, by the offsets of its request's items."""
    rows = zip(
        batch.mm_inputs, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True
    )
    for inputs, start, length in rows:
        embeddings: dict[int, list[float]] = {}
        for item in inputs.mm_items if inputs else ():
            positions = [at for first, last in item.offsets for at in range(first, last + 1)]
            embeddings.update(zip(positions, item.feature.tolist(), strict=True))
        yield from (embeddings.get(at, _TEXT) for at in range(start, start + length))
