"""A model that counts, so that the tests can work out every token by hand."""

from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config, Request, Sampled


class Counter(Executor):
    """After token t comes t + 1. Only the first draft that it proposes is right."""

    def __init__(self, draft_tokens=0):
        self.draft_tokens = draft_tokens
        self.batches = []
        self.collectives = []

    def run(self, batch):
        self.batches.append(batch)
        return [self.answer(row) for row in batch.rows]

    def answer(self, row):
        tokens = [row.tokens[-row.num_drafts - 1] + 1]
        for draft in row.tokens[len(row.tokens) - row.num_drafts :]:
            if draft != tokens[-1]:
                break
            tokens.append(draft + 1)
        return Sampled(tokens, [tokens[-1] + 1, *[0] * self.draft_tokens][: self.draft_tokens])

    def collective(self, rank, name):
        self.collectives.append((rank, name))

    def rows(self, batch=-1):
        """A batch as {request id: (start, tokens)}."""
        return {row.request_id: (row.start, row.tokens) for row in self.batches[batch].rows}

    def kinds(self, rank=0):
        """A rank's step types, by their initials."""
        return "".join(batch.kind[0] for batch in self.batches if batch.rank == rank)


def start(engine, **settings):
    """An engine or a scheduler, with limits that are ample unless given, and its model."""
    ample = {
        "max_batch_tokens": 64,
        "max_batch_requests": 8,
        "block_size": 2,
        "num_blocks": 64,
        "max_model_len": 64,
    }
    config = Config(**ample | settings)
    model = Counter(config.draft_tokens)
    return engine(config, model), model


def request(id, prompt, max_tokens, **fields):
    """A request whose prompt counts from 100 for "a", from 200 for "b", and so on."""
    first = 100 * (ord(id) - ord("a") + 1)
    return Request(id, range(first, first + prompt), max_tokens, **fields)


def play(engine, steps, *requests):
    for each in requests:
        engine.submit(each)
    return [engine.step() for _ in range(steps)]


def finishes(steps):
    return {out.request_id: out.finish for step in steps for out in step.outputs if out.finish}


def tokens(steps, id):
    return [t for step in steps for out in step.outputs if out.request_id == id for t in out.tokens]
