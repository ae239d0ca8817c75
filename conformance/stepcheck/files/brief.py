"""Long lists of numbers, short enough for a sentence."""

from collections.abc import Sequence

_MOST_VALUES, _VALUES_AT_EACH_END = 12, 5


def brief(values: Sequence[int | None]) -> str:
    shown: Sequence[object] = ["-" if value is None else value for value in values]
    if len(values) > _MOST_VALUES:
        shown = (*shown[:_VALUES_AT_EACH_END], "...", *shown[-_VALUES_AT_EACH_END:])
    return f"[{', '.join(map(str, shown))}]"
