"""What a run of a workload cost. The field names are the keys of `--json` and of a baseline."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from attrs import field, fields, frozen

HIGHER, LOWER = 1, -1
_SECONDS, _SHARE, _COUNT = "{:,g} s", "{:.1%}", "{:,}"


def _figure(label: str, style: str, better: int = 0) -> Any:
    return field(metadata={"label": label, "style": style, "better": better})


class Line(NamedTuple):
    """One figure, for a table."""

    label: str
    text: str
    value: float | None


@frozen(kw_only=True)
class Figures:
    """All times are modelled. None stands for what the run did not show."""

    requests: int = _figure("requests", _COUNT)
    refused: int = _figure("refused or cut short", _COUNT, LOWER)
    prompt_tokens: int = _figure("prompt tokens", _COUNT)
    output_tokens: int = _figure("output tokens", _COUNT)
    steps: int = _figure("steps", _COUNT)
    rows: int = _figure("rows", _COUNT)
    modelled_seconds: float = _figure("duration*", "{:,.1f} s")
    tokens_per_second: float = _figure("throughput*", "{:,.0f} tokens/s", HIGHER)
    first_token_median: float | None = _figure("to first token*, median", _SECONDS, LOWER)
    first_token_p99: float | None = _figure("to first token*, p99", _SECONDS, LOWER)
    between_tokens_median: float | None = _figure("between tokens*, median", _SECONDS, LOWER)
    between_tokens_p99: float | None = _figure("between tokens*, p99", _SECONDS, LOWER)
    longest_wait: float | None = _figure("longest wait*", _SECONDS, LOWER)
    preemptions: int = _figure("preemptions", _COUNT, LOWER)
    recomputed_tokens: int = _figure("recomputed tokens", _COUNT, LOWER)
    prefix_hit_rate: float = _figure("prefix hit rate", _SHARE, HIGHER)
    budget_use: float = _figure("budget use, mean over steps", _SHARE)
    pool_use: float | None = _figure("pool use, mean over steps", _SHARE)
    pool_use_peak: float | None = _figure("pool use, peak", _SHARE)
    placeholder_steps: list[int]
    """For each rank."""
    waiting_seconds: dict[str, float]
    """By reason, added up over all requests."""

    def lines(self) -> Iterator[Line]:
        for each in fields(Figures):
            if each.metadata:
                value = getattr(self, each.name)
                yield Line(each.metadata["label"], spell(each.name, value), value)
        for rank, steps in enumerate(self.placeholder_steps):
            yield Line(f"placeholder steps, rank {rank}", f"{steps:,}", steps)
        for reason, seconds in self.waiting_seconds.items():
            mean = float(f"{round(seconds / self.requests, 4):.3g}")
            yield Line(f"wait per request*: {reason}", _SECONDS.format(mean), mean)


BETTER = {each.name: each.metadata["better"] for each in fields(Figures) if each.metadata}
"""The direction in which each figure improves, or 0 if there is none."""


def spell(name: str, value: float | None) -> str:
    style: str = getattr(fields(Figures), name).metadata["style"]
    return "unknown" if value is None else style.format(value)
