"""What a model computes. All the families that we run are Llama, with a few switches."""

from attrs import field, frozen
from attrs.validators import deep_iterable, optional

from stepcheck_kernels.dispatch import Activation
from stepcheck_reference.torch.rope import Rope
from stepcheck_reference.torch.validators import count, positive


@frozen(kw_only=True)
class ModelConfig:
    """The sizes and switches of a Llama-family model. The defaults are Llama's."""

    vocab_size: int = field(validator=count)
    hidden_size: int = field(validator=count)
    intermediate_size: int = field(validator=count)
    num_layers: int = field(validator=count)
    num_heads: int = field(validator=count)
    num_kv_heads: int = field(validator=count)
    head_size: int = field(validator=count)
    max_position_embeddings: int = field(validator=count)
    norm_epsilon: float = field(default=1e-6, converter=float)
    rope: Rope = field(factory=Rope)
    tied_embeddings: bool = False
    biases: frozenset[str] = frozenset()
    """The projections that have one, such as `q_proj`."""
    activation: Activation = "silu"

    windows: tuple[int | None, ...] = field(default=(), validator=deep_iterable(optional(count)))
    """How many positions each layer sees, its own included. None, or no entries, means all."""
    window_rope: Rope | None = None
    """For the layers with a window, if theirs differs."""
    head_norms: bool = False
    """Each query and key goes through an RMS norm."""
    output_norms: bool = False
    """So do the outputs of attention and of the MLP, before they are added."""
    norm_offset: float = 0.0
    """Added to the stored weight of every norm."""
    embedding_scale: float = 1.0
    attention_scale: float | None = field(default=None, validator=optional(positive))
    """By default `head_size ** -0.5`."""
    logit_cap: float | None = field(default=None, validator=optional(positive))

    eos_token_ids: tuple[int, ...] = ()
    repetition_penalty: float = field(default=1.0, validator=positive)
    """Divides the positive logits of the tokens in a context, and multiplies the negative ones."""
    suppressed_tokens: tuple[int, ...] = ()

    def __attrs_post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} heads cannot share {self.num_kv_heads} KV heads")
        if self.head_size % 2:
            raise ValueError(f"RoPE needs an even head size, not {self.head_size}")
        if self.windows and len(self.windows) != self.num_layers:
            raise ValueError(f"{len(self.windows)} layer types for {self.num_layers} layers")

    @property
    def layer_windows(self) -> tuple[int | None, ...]:
        return self.windows or (None,) * self.num_layers

    def rope_of(self, window: int | None) -> Rope:
        return self.window_rope if window and self.window_rope else self.rope
