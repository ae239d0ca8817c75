"""Rows of one session as the turns of a conversation.

A client sends the whole conversation with every turn, but AIPerf's rows count only what is new. So
turns of 1,000 and 100 tokens, with an answer of 50 between them, are prompts of 1,000 and 1,150.
"""

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepcheck.files.errors import InputError
from stepcheck.workload.entries import MAX_LENGTH, Entry

FIRST_TURN = -1


class Turns(NamedTuple):
    """Each array has one entry for each request."""

    previous: np.ndarray
    """The index of the turn before it, or `FIRST_TURN`."""
    conversations: np.ndarray
    """Numbered from 0. A request without a session is one by itself."""
    prompts: np.ndarray
    history: bool
    """Some of the prompts have had their history added."""


def link(path: Path, entries: Sequence[Entry], history: bool | None, block: int) -> Turns:
    """The entries are in the order of time. History adds up unless the user says otherwise."""
    latest: dict[str | None, int] = {}
    previous, conversations, prompts = list[int](), list[int](), list[int]()
    begun = 0
    for index, entry in enumerate(entries):
        before, prompt = latest.get(entry.session, FIRST_TURN), entry.prompt
        if entry.session is not None:
            latest[entry.session] = index
        if before == FIRST_TURN:
            conversations.append(begun)
            begun += 1
        else:
            conversations.append(conversations[before])
            if history is None and _repeats(entries[before], entry, block):
                raise InputError(
                    f"{path}, line {entry.line}: this turn's ids begin with those of the turn "
                    "before; use --no-history if a prompt already includes its conversation so "
                    "far, and --history if not"
                )
            if history is not False:
                prompt += prompts[before] + entries[before].output
        if prompt > MAX_LENGTH:
            raise InputError(
                f"{path}, line {entry.line}: with its history this prompt is over {MAX_LENGTH:,} "
                "tokens; use --no-history if a prompt already includes its conversation so far"
            )
        previous.append(before)
        prompts.append(prompt)
    adds_up = history is not False and begun < len(entries)
    return Turns(np.array(previous), np.array(conversations), np.array(prompts), adds_up)


def _repeats(before: Entry, turn: Entry, block: int) -> bool:
    whole_blocks = before.ids[: before.prompt // block * array("q").itemsize]
    return bool(whole_blocks) and turn.ids.startswith(whole_blocks)
