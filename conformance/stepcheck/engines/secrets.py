"""Keeps the secrets in an `exec:` command out of reports, which CI uploads.

Nothing marks a secret, so this errs on the safe side. It masks the value of every environment
variable that the command sets, of every flag, header or query parameter whose name suggests a
secret, and a URL's password. Small numbers, `true`, `false` and search paths stay.
"""

import re
import shlex
from collections.abc import Iterator
from itertools import pairwise

MASK = "***"

_TELLING = r"[\w-]*(?:key|token|secret|pass|credential|auth)[\w-]*"
_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Za-z_]\w*)=(.+)", re.DOTALL)
_WITHIN_A_WORD = (
    re.compile(rf"(?i)(?:^|[\s=])(?:{_TELLING}=|-{_TELLING}\s+)(\S+)"),
    re.compile(rf"(?i)(?:^|[\s=]){_TELLING}:\s+(?:(?:basic|bearer)\s+)?(\S+)"),
    re.compile(rf"(?i)[?&]{_TELLING}=([^\s&]+)"),
    re.compile(r"(?i)\bbearer\s+(\S+)"),
    re.compile(r"://(?:[^/:@\s]*:)?([^/@\s]+)@"),
)
_HARMLESS = re.compile(r"(?i)[\d.]{1,5}|true|false")
_SHORTEST_IN_FREE_TEXT = 4


def masked(name: str, all_variables: bool = True) -> str:
    """An engine's name as it may be shown."""
    words = _words(name)
    if not (secrets := _secrets(words, all_variables)):
        return name
    whole = re.compile(rf"(?<![^=:/\s])(?:{_any_of(secrets)})(?![^@&\s])")
    return "exec:" + shlex.join(whole.sub(MASK, word) for word in words)


def hidden(name: str, text: str) -> str:
    """Any text, without the secrets in an engine's name."""
    secrets = [each for each in _secrets(_words(name)) if len(each) >= _SHORTEST_IN_FREE_TEXT]
    return re.sub(_any_of(secrets), MASK, text) if secrets else text


def _words(name: str) -> list[str]:
    command = name.removeprefix("exec:") if name.startswith("exec:") else ""
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()


def _secrets(words: list[str], all_variables: bool = True) -> list[str]:
    return [each for each in _candidates(words, all_variables) if not _HARMLESS.fullmatch(each)]


def _candidates(words: list[str], all_variables: bool) -> Iterator[str]:
    for before, word in pairwise(["", *words]):
        if re.fullmatch(f"(?i)-{_TELLING}", before) and not word.startswith("-"):
            yield word
        if setting := _ASSIGNMENT.fullmatch(word):
            is_wanted = all_variables or re.fullmatch(f"(?i){_TELLING}", setting[1])
            if is_wanted and not setting[1].endswith("PATH"):
                yield setting[2]
        for pattern in _WITHIN_A_WORD:
            yield from pattern.findall(word)


def _any_of(secrets: list[str]) -> str:
    return "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
