"""The work list covers each tile once, in items of about equal length, and fits its buffers."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import examples, torch

# isort: split
from stepcheck_kernels.tiling import Card, Heads, choose_tiling
from stepcheck_kernels.work import list_work, most_items, most_parts

pasts = st.integers(0, 300) | st.integers(0, 40_000)
queries = st.integers(1, 4) | st.integers(1, 700)


@examples(100)
@given(
    rows=st.lists(st.tuples(queries, pasts), min_size=1, max_size=40),
    heads=st.sampled_from([(32, 8, 128), (9, 3, 64), (4, 1, 256), (40, 40, 128)]),
    window=st.sampled_from([None, 512]),
)
@example(rows=[(1, 32_767)] * 4 + [(16, 0)], heads=(32, 8, 128), window=None)
@example(rows=[(1, 32_767)] + [(1, 50)] * 63, heads=(32, 8, 128), window=None)
def test_the_work_is_whole_and_even(rows, heads, window):
    heads = Heads(*heads, torch.bfloat16)
    lengths, before = np.array(rows).T
    tiling = choose_tiling(heads, int(lengths.max()), Card.of(torch.device("cpu")))
    items = list_work(tiling, lengths, lengths + before, np.arange(len(rows)), window)
    line, first_lane, end_lane, shift, start, end, part, first_part, parts = items.T

    turns = -((start - end) // tiling.positions)
    assert turns.max() <= max(2, 2 * turns.sum() * heads.kv_count / tiling.programs)
    assert (np.diff(turns) <= 0).all()
    assert len(items) <= most_items(tiling, lengths.sum(), len(rows))
    stored = part[parts > 1].tolist()
    assert len(set(stored)) == len(stored)
    assert max(stored, default=0) < most_parts(tiling)

    lane = 0
    token_rows = np.arange(len(rows)).repeat(lengths)
    positions = np.concatenate([np.arange(past, past + length) for length, past in rows])
    while lane < lengths.sum() * heads.group:
        own = np.flatnonzero(first_lane == lane)
        own = own[part[own].argsort()]
        first, last = lane // heads.group, (end_lane[own[0]] - 1) // heads.group
        assert (part[own] - first_part[own]).tolist() == list(range(parts[own[0]]))
        assert {*line[own]} == {token_rows[first], token_rows[last]}
        assert {*shift[own]} == {positions[first] - first}
        oldest = max(0, positions[first] - window + 1) if window else 0
        assert [*start[own], positions[last] + 1] == [oldest, *end[own]]
        lane = end_lane[own[0]]
