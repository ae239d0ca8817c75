"""Which of a scheduler's caches holds which of a model's layers."""

from attrs import frozen

from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_spec.records import Config


@frozen
class CacheLayout:
    span: int | None
    """How many positions a row has addresses for, up to each of its tokens. None means all."""
    block_size: int
    num_blocks: int
    """Of its pool."""
    pool: int
    """Equal for the caches that share one."""
    layers: tuple[int, ...]


def lay_out(model: ModelConfig, config: Config) -> list[CacheLayout]:
    layers = tuple(range(model.num_layers))
    return [CacheLayout(None, config.block_size, config.num_blocks, 0, layers)]
