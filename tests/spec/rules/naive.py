"""The cache rules as the specification words them: every row reads every position, every time."""

from stepcheck_spec.events import Ran, Submitted
from stepcheck_spec.features.cache_reset import CacheReset


class NaiveCache:
    """A slot holds the namespace and the prefix themselves. Nothing is shared with the checker."""

    def __init__(self, config):
        self.size, self.pool = config.block_size, config.num_blocks * config.block_size
        self.requests, self.tokens = {}, {}
        self.slots, self.named = {}, set()

    def hear(self, event):
        """The rule and the clause that it breaks, if any."""
        match event:
            case Submitted(request):
                self.requests[request.id], self.tokens[request.id] = request, request.prompt
            case CacheReset(True):
                self.slots.clear()
            case Ran(batch, results):
                broken = self.capacity(batch) or self.integrity(batch)
                for row, result in zip(batch.rows, results, strict=True):
                    own = self.tokens[row.request_id]
                    end = row.start + len(row.tokens) - row.num_drafts
                    if end + len(result.tokens) > len(own):
                        self.tokens[row.request_id] = own[:end] + result.tokens
                return broken
        return None

    def block(self, block):
        return range(block * self.size, (block + 1) * self.size)

    def addresses(self, row):
        return row.slots or [slot for block in row.blocks or () for slot in self.block(block)]

    def wanted(self, row):
        tokens = self.tokens[row.request_id][: row.start] + row.tokens
        namespace = self.requests[row.request_id].namespace
        return [(namespace, tokens[: at + 1]) for at in range(len(tokens))]

    def capacity(self, batch):
        for row in batch.rows:
            if len(self.addresses(row)) < row.start + len(row.tokens):
                return "cache-capacity", "address"
            self.named |= {
                (batch.rank, s) for s in (*self.addresses(row), *(row.write_slots or ()))
            }
            if sum(rank == batch.rank for rank, _ in self.named) > self.pool:
                return "cache-capacity", "pool"
        return None

    def integrity(self, batch):
        rank, slots, written = batch.rank, self.slots, {}
        for source, destination in batch.copies:
            for old, new in zip(self.block(source), self.block(destination), strict=True):
                slots[rank, new] = slots.get((rank, old))
        for row in batch.rows:
            targets = row.write_slots or self.addresses(row)[row.start :]
            for slot, value in zip(targets, self.wanted(row)[row.start :], strict=False):
                if written.setdefault((rank, slot), value) != value:
                    return "kv-integrity", "clash"
        slots |= written
        for row in batch.rows:
            for slot, value in zip(self.addresses(row), self.wanted(row), strict=False):
                if (found := slots.get((rank, slot))) != value:
                    return "kv-integrity", "foreign" if found else "unwritten"
        return None
