"""Numbers as people write them. What could be read two ways is refused."""

import math
import re
from typing import Any
from unicodedata import normalize

from stepcheck.files.json_file import require

_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,' \u2019])\d{3}(?:(?P=mark)\d{3})*")
_GROUPED_DECIMAL = re.compile(rf"({_GROUPED.pattern})(?!(?P=mark))[.,](\d+)")
_DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_NOTHING = {"", "-", "\\n", "n/a", "#n/a", "na", "nan", "nil", "none", "null"}
"""How databases, data frames and spreadsheets write that a cell has no value."""


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.casefold() in _NOTHING
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def number(cell: Any, separator: str | None, whole: bool) -> float | None:
    """None if it is no number. The file's separator says what a comma can be."""
    if isinstance(cell, bool) or not isinstance(cell, int | float | str):
        return None
    if type(cell) is str and cell.isdecimal() and len(cell) < 20:
        return float(cell)
    text = normalize("NFKC", str(cell)).strip()
    if both := _GROUPED_DECIMAL.fullmatch(text):
        text = f"{both[1].replace(both['mark'], '')}.{both[3]}"
    elif isinstance(cell, str) and (grouped := _GROUPED.fullmatch(text)):
        mark = grouped["mark"]
        if mark not in ".," or text.count(mark) > 1 or (whole and mark == (separator or ",")):
            return float(text.replace(mark, ""))
        decimal = not whole and (mark == "." or separator == ";")
        require(decimal, f"{text!r} may be thousands or a fraction; write it without {mark!r}")
    if not _DECIMAL.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None
