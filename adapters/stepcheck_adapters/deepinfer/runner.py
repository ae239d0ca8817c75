"""Play DeepInfer's model runner, which knows only what the worker passes it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from deepinfer._stepcheck import block_table, token_ids
from deepinfer.sampling_params import SamplingParams
from deepinfer.sequence import (
    PLACEHOLDER_REQUEST_ID,
    MTPPredictInfo,
    SampledInfo,
    SamplerOutput,
    SequenceData,
    SequenceMetadata,
)

from stepcheck_adapters.deepinfer.stand_ins import EOS, VOCABULARY, nothing
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Kind, Row, Sampled

REJECTED = -1
"""What the sampler writes in place of a draft that it does not accept."""
UNKNOWN = -1
"""What a row has for padding, and where it is longer than the tokens that its sequence has."""


@functools.cache
def _placeholder(is_prompt: bool) -> Any:
    """The padding row of a rank that has no work."""
    data = SequenceData([0])
    return SequenceMetadata(
        request_id=PLACEHOLDER_REQUEST_ID,
        seq_id=0,
        is_prompt=is_prompt,
        seq_data=data,
        compressed_seq_data=data,
        multi_modal_data=None,
        sampling_params=SamplingParams(),
        block_table=[0],
        seqlen_q=1,
        seqlen_k=1,
        last_output_token=0,
        last_accepted_token=[],
        last_next_n_token=[],
    )


class Forward(NamedTuple):
    model_output: Sequence[Sampled]
    input_metadata: Batch
    graph_size: int = 0


class ModelRunner:
    """Turns the scheduler's metadata into a batch, untrimmed, and the results into tensors.

    DeepInfer has one EOS id for all requests. So each request's stop token is EOS on its side.
    """

    use_cuda_graph = False
    post_process = nothing
    _placeholder_seq_metadata = staticmethod(_placeholder)

    def __init__(self, executor: Executor, rank: int) -> None:
        self._executor = executor
        self._rank = rank
        self.stop_tokens: dict[str, int | None] = {}

    def from_engine(self, request_id: str, tokens: Sequence[int]) -> list[int]:
        stop = self.stop_tokens[request_id]
        return [stop if token == EOS and stop is not None else token for token in tokens]

    def _to_engine(self, request_id: str, tokens: Sequence[int]) -> list[int]:
        stop = self.stop_tokens[request_id]
        return [EOS if token == stop else token for token in tokens]

    def execute_main_model(
        self, sequences: list[Any], cache: None, metadata_zos: Any, total_q: int | None = None
    ) -> Forward:
        rows = [
            self._row(sequence, index, metadata_zos)
            for index, sequence in enumerate(sequences)
            if not sequence.is_placeholder
        ]
        batch = Batch(rows, self._rank, Kind.PREFILL if sequences[0].is_prompt else Kind.DECODE)
        return Forward(self._executor.run(batch), batch)

    def _row(self, sequence: Any, index: int, overlap: Any) -> Row:
        """With overlap, a row that was in the previous batch takes its tokens from that result."""
        size = sequence.seqlen_q
        end = sequence.seqlen_k if overlap is None else int(overlap.seqlens_k[index])
        start = end - size
        previous = -1 if overlap is None else overlap.remap[index]
        if sequence.is_prompt:
            tokens = token_ids(sequence, start, end)
        elif previous < 0:
            tokens = token_ids(sequence, start, start + 1) + sequence.last_next_n_token
        else:
            tokens = [overlap.prev_sampled_token_ids[previous]]
            tokens += overlap.prev_predict_token_ids[previous]
        tokens = [UNKNOWN if token == VOCABULARY - 1 else token for token in tokens]
        tokens += [UNKNOWN] * (size - len(tokens))
        request_id = sequence.request_id
        return Row(
            request_id,
            start,
            self.from_engine(request_id, tokens[:size]),
            block_table(sequence),
            num_drafts=0 if sequence.is_prompt else size - 1,
        )

    def execute_sample(
        self, sequences: list[Any], batch: Batch, results: Sequence[Sampled], cache: None
    ) -> Any:
        if not batch.rows:
            return None
        pairs = list(zip(batch.rows, results, strict=True))
        tokens = [self._to_engine(row.request_id, result.tokens) for row, result in pairs]
        drafts = [self._to_engine(row.request_id, result.drafts) for row, result in pairs]
        newest = [each[-1] for each in tokens]
        output = SamplerOutput(
            _sampled(newest), sampled_token_ids_gpu=newest, predict_token_ids_gpu=drafts
        )
        if batch.kind is Kind.DECODE and any(drafts):  # DeepInfer drafts nothing in a prefill.
            _add_drafts(output, batch.rows, [each[:-1] for each in tokens], drafts)
        return output


def _add_drafts(
    output: Any, rows: Sequence[Row], accepted: list[list[int]], proposed: list[list[int]]
) -> None:
    """Accepted drafts lie in one flat tensor, with a place for each token of the batch."""
    places = [
        tokens + [REJECTED] * (len(row.tokens) - len(tokens))
        for row, tokens in zip(rows, accepted, strict=True)
    ]
    output.verified_tokens = _sampled(list(itertools.chain(*places)))
    output.first_token_positions = _tensor([0, *itertools.accumulate(map(len, places[:-1]))])
    output.num_accepted_tokens_gpu = np.array([len(tokens) for tokens in accepted], np.int32)
    output.predict_tokens = MTPPredictInfo(_tensor(proposed))


def _sampled(tokens: list[int]) -> Any:
    return SampledInfo(token_ids=_tensor(tokens), token_logprobs=np.zeros(len(tokens), np.float32))


def _tensor(values: Sequence[Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int32))
