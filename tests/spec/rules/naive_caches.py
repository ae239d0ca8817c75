"""The rules for several caches as the specification words them, with no short cut."""

from stepcheck_spec.events import Ran, Submitted
from stepcheck_spec.features.cache_reset import CacheReset


class _Broken(Exception):
    pass


class NaiveCaches:
    """A block is its cache, and the prefixes at its offsets. Nothing is shared with the checker."""

    def __init__(self, config):
        self.config, self.requests, self.tokens, self.blocks = config, {}, {}, {}

    def hear(self, event):
        """The rule that it breaks, if any. The size of a pool is not looked at."""
        match event:
            case Submitted(request):
                self.requests[request.id], self.tokens[request.id] = request, request.prompt
            case CacheReset(True):
                self.blocks.clear()
            case Ran(batch, results):
                try:
                    self.run(batch, results)
                except _Broken as broken:
                    return broken.args[0]
        return None

    def run(self, batch, results):
        early, writes, late = [], [], []
        for row in batch.rows:
            for cache, entry in enumerate(row.caches):
                reads, own = self.accesses(row, cache, entry)
                (early if getattr(entry, "reads_first", True) else late).extend(reads)
                writes += own
        for source, destination in batch.copies:
            cache, cells = self.blocks.get(source, (None, {}))
            self.blocks[destination] = cache, dict(cells)
        self.read(early)
        states = [each for each in early if self.config.caches[each[0]].kind == "state"]
        for index, (cache, place, value, id) in enumerate(writes):
            rivals = writes[:index] + [s for s in states if s[3] != id or s[0] != cache]
            for other in (each for each in rivals if each[1][0] == place[0]):
                if other[0] != cache or (other[1] == place and other[2] != value):
                    raise _Broken("kv-integrity")
            self.write(cache, place, value)
        self.read(late)
        self.answer(batch, results)

    def answer(self, batch, results):
        for row, result in zip(batch.rows, results, strict=True):
            own, end = self.tokens[row.request_id], row.start + len(row.tokens) - row.num_drafts
            if end >= len(own):
                self.tokens[row.request_id] = own[:end] + result.tokens
            for cache, entry in enumerate(row.caches):
                first = end + len(result.tokens) - 1
                last = min(first + getattr(entry, "scratch", 0), self.config.max_model_len)
                for position in range(first, last):
                    self.write(cache, self.place(cache, entry, position), "junk")

    def accesses(self, row, cache, entry):
        id, start, kind = row.request_id, row.start, self.config.caches[cache]
        tokens, end = self.tokens[id][:start] + row.tokens, start + len(row.tokens)

        def access(place, length):
            return cache, place, (self.requests[id].namespace, tokens[:length]), id

        if kind.kind == "state":
            if start and entry.read is None:
                raise _Broken("cache-capacity")
            reads = [] if entry.read is None else [access((entry.read, 0), start)]
            return reads, [access((block, 0), length) for length, block in entry.writes]
        span = kind.span or end
        first = start - start % span if kind.kind == "chunk" else max(0, start - span + 1)
        reads = range(first, start if entry.reads_first else end)
        if entry.write_slots is None:
            places = [self.place(cache, entry, position) for position in range(start, end)]
        else:
            places = [None if s is None else divmod(s, self.size(cache)) for s in entry.write_slots]
        return (
            [access(self.place(cache, entry, position), position + 1) for position in reads],
            [access(place, length) for length, place in enumerate(places, start + 1) if place],
        )

    def size(self, cache):
        return self.config.caches[cache].block_size or self.config.block_size

    def place(self, cache, table, position):
        size = self.size(cache)
        entries, index = table.slots, position
        if table.slots is None:
            entries, index = table.blocks, position // size
        if index >= len(entries) or entries[index] is None:
            raise _Broken("cache-capacity")
        return (entries[index], position % size) if table.blocks else divmod(entries[index], size)

    def write(self, cache, place, value):
        if self.blocks.get(place[0], (None,))[0] != cache:
            self.blocks[place[0]] = cache, {}
        self.blocks[place[0]][1][place[1]] = value

    def read(self, reads):
        for cache, (block, offset), value, _ in reads:
            owner, cells = self.blocks.get(block, (None, {}))
            if owner != cache or cells.get(offset) != value:
                raise _Broken("kv-integrity")
