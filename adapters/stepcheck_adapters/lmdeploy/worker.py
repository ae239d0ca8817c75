"""The executor and the model agent, without a GPU.

The engine sends a decode as a mere difference from the last one. The tokens, the positions and the
counts that stop a request are all kept by the agent, so its real step runs here. Only the forward
pass and the sampling are replaced.
"""

import asyncio
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from lmdeploy.pytorch.distributed import get_dist_manager
from lmdeploy.pytorch.engine.model_agent.agent import _H2D_INPUT_KEYS, BaseModelAgent
from lmdeploy.pytorch.spec_decode import build_spec_agent
from lmdeploy.pytorch.strategies import build_strategy_factory

from stepcheck_adapters.lmdeploy.event_loop import SteppedLoop
from stepcheck_adapters.rows import KernelError, check_longest
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Row

MODEL = SimpleNamespace(
    model_paradigm="ar", bos_token_id=0, use_mrope=False, num_replicate_key_value_heads=1
)
_PADDING = 0
"""The block that the engine reserves, and pads its tables with."""


class Agent(BaseModelAgent):
    def __init__(self, cache_config: Any, misc_config: Any, model: Executor) -> None:
        self.cache_config, self.misc_config, self.model = cache_config, misc_config, model
        self.rank, self.need_output = 0, True
        self.cache_engine = self.kv_connector = self.memdecode_agent = None
        self.dist_ctx = get_dist_manager().current_context()
        self.strategy_factory = build_strategy_factory(MODEL, misc_config)
        self.agent_strategy = self.strategy_factory.build_model_agent_strategy()
        self.spec_agent = build_spec_agent(
            None, None, self.dist_ctx, None, self.agent_strategy, misc_config, device="cpu"
        )
        self._init_runtime_state()
        self.outputs: deque[Any] = deque()
        self.names: list[str] = []

    async def take(self, payload: Mapping[str, Any]) -> None:
        """The model is not told whose rows it has. The sampler is, and so the rows are named."""
        moved = {
            key: value.to_device("cpu") if key in _H2D_INPUT_KEYS and value is not None else value
            for key, value in payload.items()
        }
        self.names = [owner["session_id"] for owner in moved["sampling_inputs"].session_ctx]
        await self._async_step(**moved)

    async def _async_model_forward(self, inputs: Any, **_: Any) -> dict[str, Any]:
        """In place of each row's logits there is its token.

        A prefill batch is called mixed, since a preempted request that has kept its KV comes back
        in one with a single token, which is a decode row.
        """
        rows = self._rows(inputs)
        results = self.model.run(Batch(rows, kind="decode" if inputs.is_decoding else "mixed"))
        for row in rows:
            check_longest("max_q_seqlen", inputs.max_q_seqlen, (0, len(row.tokens)))
            check_longest("max_kv_seqlen", inputs.max_kv_seqlen, (0, row.start + len(row.tokens)))
        return {"logits": torch.tensor([[sampled.tokens[0] for sampled in results]])}

    async def async_sampling_logits(
        self, logits: torch.Tensor, inputs: Any, extra_inputs: Any, sampling_inputs: Any
    ) -> tuple[Any, ...]:
        return logits, None, logits, extra_inputs

    def _push_output(self, output: Any) -> None:
        self.outputs.append(output)

    def _rows(self, inputs: Any) -> list[Row]:
        starts, lengths = inputs.history_lengths.tolist(), inputs.seq_length.tolist()
        if len(starts) != len(self.names):
            raise KernelError(f"the agent has {len(starts)} rows for {len(self.names)} requests")
        tokens = inputs.input_ids.flatten().split(lengths)
        return [
            self._row(name, start, own.tolist(), table)
            for name, start, own, table in zip(
                self.names, starts, tokens, inputs.block_offsets.tolist(), strict=True
            )
        ]

    def _row(self, name: str, start: int, tokens: list[int], table: list[int]) -> Row:
        """The table counts in the kernel's blocks, of which the pool's may hold several."""
        size, parts = self.cache_config.block_size, self._kernel_blocks_per_block
        blocks = [entry // parts for entry in table[::parts]]
        if table != [block * parts + part for block in blocks for part in range(parts)]:
            raise KernelError(f"the table of {name} is not made of whole blocks: {table}")
        read = blocks[: -(-(start + len(tokens)) // size)]
        return Row(name, start, tokens, [block for block in read if block != _PADDING])

    @property
    def _kernel_blocks_per_block(self) -> int:
        return int(self.cache_config.block_size // self.cache_config.kernel_block_size)


class Device:
    """Stands in for `UniExecutor`. A batch runs at once, and its result comes a step later."""

    device_type = "cpu"
    model_config = MODEL

    def __init__(self, agent: Agent, loop: SteppedLoop) -> None:
        self.agent, self.loop = agent, loop
        self.cache_config, self.misc_config = agent.cache_config, agent.misc_config

    async def forward_async(self, payload: Mapping[str, Any]) -> None:
        await self.agent.take(payload)

    async def get_output_async(self) -> Any:
        await self.loop.middle_of_next_step()
        return self.agent.outputs.popleft()

    async def sleep(self, level: int) -> None:
        """Here the real agent also gives its KV cache back to the GPU."""
        self.agent.outputs.clear()
        self.agent.reset_runtime_state()

    async def wait_tasks(self) -> None:
        await asyncio.Event().wait()

    def _nothing(self, *_: Any) -> None:
        pass

    init = start = stop = release = wakeup = get_input_processor = _nothing
