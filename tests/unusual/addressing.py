"""Engines with unusual addresses, or none."""

import numpy as np
from attrs import evolve

from stepcheck import Batch
from tests.unusual.base import Paged, features_but


class SparseSlots(Paged):
    """Allocates and shares single tokens, at slots that lie far apart."""

    def choose_page_size(self):
        return 1

    def name_page(self, index):
        return 13 + 7919 * index

    def address(self, job, row):
        return evolve(row, slots=job.pages[: row.start + len(row.tokens)])


class SparseWriteSlots(SparseSlots):
    """Also says where it writes."""

    def address(self, job, row):
        row = super().address(job, row)
        return evolve(row, write_slots=row.slots[row.start :])


class BlocksWithWriteSlots(Paged):
    """Gives a block table for reading and slots for writing."""

    def address(self, job, row):
        size = self.page_size
        positions = range(row.start, row.start + len(row.tokens))
        slots = [job.pages[position // size] * size + position % size for position in positions]
        return evolve(row, blocks=job.pages, write_slots=slots)


class HugeBlockIds(Paged):
    """Numbers its blocks downwards from 2**48, with gaps."""

    def name_page(self, index):
        return 2**48 - 1_000_003 * index


class Hidden(Paged):
    """Shows no address, and shares whole blocks."""

    def address(self, job, row):
        return row


class HiddenTokens(Hidden):
    """Shows no address, and shares single tokens."""

    def choose_page_size(self):
        return 1


class HiddenUncached(HiddenTokens):
    """Shows no address, and packs its rows so tightly that whole blocks would not fit."""

    profile = features_but("prefix_cache", "namespace")


class Opaque(Hidden):
    """Shows neither addresses nor free blocks."""

    def free_blocks(self):
        return None


class OpaqueUncached(Opaque):
    """The same, without a prefix cache."""

    profile = HiddenUncached.profile


class ReusedBuffers(Paged):
    """Passes numpy arrays, and overwrites the arrays after each call."""

    def launch(self, batches):
        return [self.run_from_buffers(batch) for batch in batches]

    def run_from_buffers(self, batch):
        rows, buffers = [], []
        for row in batch.rows:
            tokens, blocks = np.array(row.tokens, np.int32), np.array(row.blocks, np.int32)
            rows.append(evolve(row, tokens=tokens, blocks=blocks))
            buffers += [tokens, blocks]
        results = self.executor.run(Batch(rows, batch.rank, batch.kind))
        for buffer in buffers:
            buffer.fill(-1)
        rows.clear()
        return results

    def report(self):
        return [evolve(out, tokens=np.array(out.tokens, np.int64)) for out in super().report()]

    def free_blocks(self):
        return np.array(super().free_blocks())


class NumpyScalars(Paged):
    """Passes the numbers that indexing a numpy array gives."""

    def address(self, job, row):
        start, drafts = np.array([row.start, row.num_drafts], np.int32)
        tokens, blocks = list(np.array(row.tokens, np.int32)), list(np.array(job.pages, np.int32))
        return evolve(row, start=start, tokens=tokens, blocks=blocks, num_drafts=drafts)
