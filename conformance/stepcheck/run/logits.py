"""Runs recorded batches on a tiny Llama, and compares the logits with unbatched dense passes.

It uses neither the checker nor its digests, so its verdict is independent of the shadow's. The
model has a layer for each of the engine's full and window caches, with that cache's window.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from attrs import define, evolve, field
from torch import Tensor

from stepcheck.files.errors import InputError
from stepcheck_reference.torch import Llama, ModelConfig, TorchExecutor, random_model
from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.events import Event, Ran, Submitted
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.records import Config, Row

TOLERANCE = 1e-5
"""Logits are about 1. Only the rotation's sines are float32, so rounding stays far below this."""

_SIZES = ModelConfig(
    vocab_size=509,
    hidden_size=16,
    intermediate_size=16,
    num_layers=1,
    num_heads=2,
    num_kv_heads=1,
    head_size=8,
    max_position_embeddings=2**21,
)
_FIRST_BLOCKS = 64
"""The executor's cache grows on demand, and most of a large pool is never used."""


class Mismatch(NamedTuple):
    """Logits that are not those of a dense pass."""

    event: int
    """The place of their batch among the run's events."""
    request_id: str
    position: int
    error: float


class LogitCheck:
    def __init__(self) -> None:
        # Engines are forked from this process, and a pool of OpenMP threads does not survive that.
        torch.set_num_threads(1)

    def covers(self, config: Config) -> bool:
        """Whether the model can use any of the caches. It does not follow transfers."""
        return not config.moves_kv and (not config.caches or bool(_usable_caches(config)))

    def first_mismatch(self, config: Config, events: Sequence[Event]) -> Mismatch | None:
        """The rows must make sense: they keep `batch-shape`, and each position has an address."""
        if not self.covers(config):
            return None
        rerun = _Rerun(config)
        for at, event in enumerate(events):
            rerun.hear(at, event)
        return min(rerun.mismatches(), default=None)


def _usable_caches(config: Config) -> list[int]:
    kinds = CacheKind.FULL, CacheKind.WINDOW
    return [place for place, cache in enumerate(config.caches) if cache.kind in kinds]


@lru_cache(maxsize=64)
def _model_for(spans: tuple[int | None, ...]) -> Llama:
    """The first cache gets a second layer, since a first layer's KV ignores the prefix."""
    sizes = evolve(_SIZES, num_layers=len(spans) + 1, windows=(*spans, spans[0]))
    return random_model(sizes, dtype=torch.float64, device="cpu")


class _Answer(NamedTuple):
    """The logits that a batch gave for one position."""

    event: int
    position: int
    logits: Tensor


@define
class _Text:
    """A request's tokens so far, and the logits that it has been served."""

    namespace: str | None
    tokens: list[int]
    answers: list[_Answer] = field(factory=list)

    def note(self, event: int, row: Row, sampled: Sequence[int], logits: Tensor) -> None:
        """Logits after a rejected draft are thrown away, so one dense pass covers all others."""
        first = row.start + len(row.tokens) - row.num_drafts
        for position, (token, line) in enumerate(zip(sampled, logits, strict=False), first):
            self.answers.append(_Answer(event, position - 1, line))
            if position == len(self.tokens):
                self.tokens.append(token)
            elif self.tokens[position] != token:  # A partial prefill: the prompt goes on otherwise.
                break


class _Rerun:
    """One run, on the model."""

    def __init__(self, config: Config) -> None:
        self._places = _usable_caches(config)
        # The model has no drafter, and uses a cache that holds one's KV as it would any other.
        caches = [
            evolve(cache, lookahead=0, num_blocks=cache.num_blocks and _FIRST_BLOCKS)
            for cache in map(config.caches.__getitem__, self._places)
        ]
        self._model = _model_for(tuple(cache.span for cache in caches) or (None,))
        blocks = min(config.num_blocks, _FIRST_BLOCKS)
        self._config = evolve(config, num_blocks=blocks, draft_tokens=0, caches=caches)
        self._texts: dict[str, _Text] = {}
        self._ids: dict[tuple[str | None, int, int], int] = {}
        self._logits: list[Tensor] = []
        self._executor = self._empty_executor()

    def hear(self, at: int, event: Event) -> None:
        match event:
            case Submitted(request):
                self._texts[request.id] = _Text(request.namespace, list(request.prompt))
            case CacheReset(voided=True):
                self._executor = self._empty_executor()
            case Ran(batch, results):
                self._logits.clear()
                self._executor.run(evolve(batch, rows=list(map(self._translate, batch.rows))))
                for row, result, logits in zip(batch.rows, results, self._logits, strict=True):
                    self._texts[row.request_id].note(at, row, result.tokens, logits)

    def mismatches(self) -> Iterator[Mismatch]:
        """The first of each request."""
        for name, text in self._texts.items():
            if not text.answers:
                continue
            positions = [answer.position for answer in text.answers]
            tokens = self._encode(text.namespace, 0, text.tokens[: max(positions) + 1])
            dense = self._model.dense_logits(tokens)[positions]
            served = torch.stack([answer.logits for answer in text.answers])
            errors = (served - dense).abs().amax(1).tolist()
            for answer, error in zip(text.answers, errors, strict=True):
                if not error <= TOLERANCE:
                    yield Mismatch(answer.event, name, answer.position, error)
                    break

    def _empty_executor(self) -> TorchExecutor:
        return TorchExecutor(
            self._model, self._config, on_logits=lambda _, logits: self._logits.append(logits)
        )

    def _translate(self, row: Row) -> Row:
        if row.blocks is None and row.slots is None and not row.caches:
            raise InputError(
                "the engine hides its addresses (its rows have neither blocks nor slots), so a "
                "real model cannot run its batches: show them, or check it without the model"
            )
        namespace = self._texts[row.request_id].namespace
        tokens = self._encode(namespace, row.start, row.tokens)
        return evolve(row, tokens=tokens, caches=[row.caches[place] for place in self._places])

    def _encode(self, namespace: str | None, start: int, tokens: Iterable[int]) -> list[int]:
        """Number the tokens as they come, apart for each namespace and position.

        So KV from elsewhere is wrong here, even among equal tokens, and a draft may be any integer.
        Where the numbers wrap, a fault could hide, but none can be made up.
        """
        ids, size = self._ids, _SIZES.vocab_size
        return [
            ids.setdefault((namespace, position, token), len(ids) % size)
            for position, token in enumerate(tokens, start)
        ]
