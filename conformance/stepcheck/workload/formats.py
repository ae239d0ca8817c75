"""Which column of a file has what.

A public format is known by the names of its two lengths. Any other log has its columns looked up
one by one, among the names that gateways and tracing systems use. Where two columns would do, the
user is asked, and what the user names always comes first.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from attrs import frozen

from stepcheck.files.json_file import require
from stepcheck.workload.names import key, matches, outermost, tails
from stepcheck.workload.table import Table, Wanted
from stepcheck.workload.times import UNIT_WORDS, Assumption

PREFIX_BLOCK = 512
_NAMES_REMEMBERED = 4096


@frozen(kw_only=True)
class Hints:
    """What the user says about a file, each by the flag of that name. None leaves it open."""

    prompt_column: str | None = None
    output_column: str | None = None
    time_column: str | None = None
    time_unit: str | None = None
    day_first: bool | None = None
    prefix_column: str | None = None
    prefix_block: int | None = None
    session_column: str | None = None
    history: bool | None = None
    run: int | None = None
    rate: float | None = None
    """Requests a second, in place of the file's times. Infinite for all at once."""


class Format(NamedTuple):
    name: str
    prompt: str
    output: str
    time: str
    assumed: Assumption | None = None
    mark: str | None = None
    """A column that tells it from a later format with the same lengths."""
    prefix_block: int = PREFIX_BLOCK


_A_MILLISECOND, _TEN_MILLISECONDS, _A_MINUTE = 0.001, 0.01, 60
BAILIAN = Format(
    "Qwen-Bailian",
    "input_length",
    "output_length",
    "timestamp",
    Assumption("Qwen-Bailian", "s", gaps=(0, _A_MINUTE)),
    mark="parent_chat_id",
    prefix_block=16,
)
MOONCAKE = Format(
    "Mooncake",
    "input_length",
    "output_length",
    "timestamp",
    Assumption("Mooncake", "ms", whole=True, gaps=(_A_MILLISECOND, _A_MINUTE)),
)
"""With sessions it is AIPerf's. Elsewhere a session's prompts already include its history."""
_FORMATS = (
    Format("Azure", "ContextTokens", "GeneratedTokens", "TIMESTAMP"),
    Format(
        "BurstGPT",
        "Request tokens",
        "Response tokens",
        "Timestamp",
        Assumption("BurstGPT", "s", gaps=(0, 5 * _A_MINUTE)),  # Its quiet hours are that sparse.
    ),
    BAILIAN,
    MOONCAKE,
    Format(
        "Vidur",
        "num_prefill_tokens",
        "num_decode_tokens",
        "arrived_at",
        Assumption("Vidur", "s", gaps=(0, _A_MINUTE)),
    ),
    Format("benchmark result", "input_lens", "output_lens", "start_times", Assumption("vLLM", "s")),
)
_LOG = Format("log", "", "", "")

_PROMPTS = ["prompt_tokens", "input_tokens", "usage.prompt_tokens", "usage.input_tokens"]
_PROMPTS += [each.prompt for each in _FORMATS]
_OUTPUTS = ["completion_tokens", "output_tokens", "usage.completion_tokens", "usage.output_tokens"]
_OUTPUTS += [each.output for each in _FORMATS]
_CACHED = "cache_read_input_tokens", "cache_creation_input_tokens"
"""Some providers count these in `input_tokens`, and some do not."""
_PREFIX, _SESSION, _DELAYS = "hash_ids", "session_id", ("delay", "delay_ms")


def _with_units(stems: str) -> list[str]:
    clocks, units = ("", "unix", "epoch", "utc"), ("", *UNIT_WORDS)
    return [stem + clock + unit for stem in stems.split() for clock in clocks for unit in units]


_ARRIVALS = _with_units(
    "arrival arrival_time arrived_at received_at start_time start_timestamp started_at"
)
_MOMENTS = _with_units("timestamp time datetime created created_at ts")
"""These may also say when a request was logged, so a name for its start comes first."""
_DATE = "date"


@frozen
class Layout:
    """Each column as the file spells it. One that JSON may bring only later is as we would."""

    format: Format
    prompt: list[str]
    """These are added up."""
    output: str
    time: str | None
    time_is_guess: bool
    date: str | None
    """For a time column that has only the time of day."""
    assumed: Assumption | None
    prefix: str | None
    prefix_block: int
    session: str | None
    delay: str | None


def wanted(hints: Hints) -> Wanted:
    named = hints.output_column, hints.time_column, hints.prefix_column, hints.session_column
    names = [*_PROMPTS, *_OUTPUTS, *_CACHED, *_ARRIVALS, *_MOMENTS, *_DELAYS]
    names += [_DATE, _PREFIX, _SESSION, *filter(None, named)]
    if hints.prompt_column:
        names += [hints.prompt_column, *hints.prompt_column.split("+")]
    keys = set(map(key, names))
    return lru_cache(_NAMES_REMEMBERED)(lambda name: not keys.isdisjoint(tails(name)))


def choose(hints: Hints, table: Table) -> Layout:
    columns = table.columns
    format = next((each for each in _FORMATS if _fits(each, columns)), _LOG)
    prompt = _prompt(hints.prompt_column, format, columns)
    output = _length("output", hints.output_column or format.output, _OUTPUTS, columns)
    time = None if hints.rate else _time(hints.time_column, format, columns)
    block = hints.prefix_block or format.prefix_block
    is_usual = bool(time and format.time and matches([format.time], [time]))
    has_sessions = format is MOONCAKE or hints.history is not None
    session = None
    if has_sessions or hints.session_column:
        session = _optional("session", hints.session_column, _SESSION, table)
    delays = outermost(matches(_DELAYS, columns)) or [_DELAYS[0]]
    return Layout(
        format,
        prompt,
        output,
        time,
        time_is_guess=not (is_usual or hints.time_column),
        date=next(iter(outermost(matches([_DATE], columns))), None),
        assumed=_assumption(format, block, columns) if is_usual else None,
        prefix=_optional("prefix", hints.prefix_column, _PREFIX, table),
        prefix_block=block,
        session=session,
        delay=session and delays[0],
    )


def listed(columns: Sequence[str]) -> str:
    return f"it has {', '.join(columns):.300}"


def _fits(format: Format, columns: list[str]) -> bool:
    names = filter(None, (format.prompt, format.output, format.mark))
    return all(matches([name], columns) for name in names)


def _assumption(format: Format, block: int, columns: list[str]) -> Assumption | None:
    """Mooncake's three names are so plain that other files have them too, often in seconds."""
    if format is not MOONCAKE or not format.assumed:
        return format.assumed
    if block == BAILIAN.prefix_block:
        return None
    if matches([_PREFIX, _SESSION], columns):
        return format.assumed
    return format.assumed._replace(gaps=(_TEN_MILLISECONDS, _A_MINUTE))


def _one(role: str, candidates: list[str]) -> str | None:
    both = " or ".join(f"{each!r:.60}" for each in candidates[:4])
    require(len(candidates) < 2, f"the {role} column may be {both}; use --{role}-column")
    return candidates[0] if candidates else None


def _named(role: str, name: str, columns: list[str]) -> str:
    if column := _one(role, outermost(matches([name], columns))):
        return column
    raise ValueError(f"there is no column {name!r:.60} ({listed(columns)}); use --{role}-column")


def _length(role: str, name: str, usual: list[str], columns: list[str]) -> str:
    if name:
        return _named(role, name, columns)
    if column := _one(role, outermost(matches(usual, columns))):
        return column
    raise ValueError(f"no known format ({listed(columns)}); use --{role}-column")


def _prompt(named: str | None, format: Format, columns: list[str]) -> list[str]:
    if named and "+" in named and not matches([named], columns):
        return [_named("prompt", part, columns) for part in named.split("+")]
    column = _length("prompt", named or format.prompt, _PROMPTS, columns)
    cached = outermost(matches(_CACHED, columns))
    if cached and not named and key(column).endswith("inputtokens"):
        raise ValueError(
            f"{column} may or may not include {cached[0]}; use --prompt-column {column} if it "
            f"does, and --prompt-column {'+'.join([column, *cached])} if not"
        )
    return [column]


def _time(named: str | None, format: Format, columns: list[str]) -> str | None:
    if named:
        return _named("time", named, columns)
    if format.time and matches([format.time], columns):
        return _named("time", format.time, columns)
    arrivals, moments = matches(_ARRIVALS, columns), matches(_MOMENTS, columns)
    if not arrivals:
        return _one("time", outermost(moments))
    further_out = [name for name, depth in moments.items() if depth < min(arrivals.values())]
    return _one("time", outermost(arrivals) + further_out)


def _optional(role: str, named: str | None, usual: str, table: Table) -> str | None:
    """An empty name switches it off."""
    if named is not None:
        return _named(role, named, table.columns) if named else None
    column = _one(role, outermost(matches([usual], table.columns)))
    return column or (None if table.separator else usual)
