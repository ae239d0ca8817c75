"""What nano-vllm gets when it imports torch, its kernels or its model. Other code is unaffected."""

import builtins
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib.util import find_spec, resolve_name
from inspect import isroutine
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np

from stepcheck_spec.errors import AdapterError


class StandIn:
    """Anything at all while the engine starts. Once it runs, a made-up answer could mislead it."""

    strict: ClassVar[bool] = False

    def __init__(self, name: str, harmless: bool = False, **members: object) -> None:
        self._name, self._harmless = name, harmless
        vars(self).update(members)

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("__"):
            raise AttributeError(name)
        return StandIn(f"{self._name}.{name}", self._harmless)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        if StandIn.strict and not self._harmless:
            raise AdapterError(
                f"This nanovllm calls {self._name} while it runs, which the adapter cannot do: "
                "it needs a GPU or a model, or is not installed."
            )
        is_decorating = len(arguments) == 1 and isroutine(arguments[0])
        return arguments[0] if is_decorating else self

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()

    def __contains__(self, item: object) -> bool:
        return True

    def __iter__(self) -> Iterator[object]:
        self()
        return iter(())

    def __exit__(self, *exception: object) -> None:
        pass

    __enter__ = __getitem__ = __or__ = __ror__ = __call__


class Tensor(np.ndarray[Any, Any]):
    """As much of a tensor as it takes to carry indices to a model."""

    def _unchanged(self, *arguments: object, **keywords: object) -> Self:
        return self

    cuda = cpu = to = pin_memory = contiguous = float = long = _unchanged

    def numel(self) -> int:
        return int(np.asarray(self).size)

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def argmax(self, dim: int) -> "Tensor":  # type: ignore[override]
        return tensor(np.asarray(self).argmax(dim))


def tensor(data: object, dtype: Any = None, **placement: object) -> Tensor:
    return np.array(data, dtype).view(Tensor)


_MODEL_CONFIG = SimpleNamespace(
    model_type="qwen3",
    architectures=["Qwen3ForCausalLM"],
    max_position_embeddings=2**31,
    vocab_size=32_000,
    num_hidden_layers=1,
    num_attention_heads=1,
    num_key_value_heads=1,
    hidden_size=64,
    head_dim=64,
    dtype=np.float32,
    torch_dtype=np.float32,
)

EOS = 1
"""The tokenizer's end of sequence. No prompt has it, and the suite's model never samples it."""

_TOKENIZER = StandIn("the tokenizer", eos_token_id=EOS)

_PACKAGES = {
    "torch": StandIn(
        "torch",
        Tensor=Tensor,
        tensor=tensor,
        as_tensor=tensor,
        from_numpy=tensor,
        cat=lambda parts, dim=0: tensor(np.concatenate([*map(np.asarray, parts)], dim)),
        int32=np.int32,
        int64=np.int64,
        long=np.int64,
        float32=np.float32,
        bool=np.bool_,
        nn=StandIn("torch.nn", functional=StandIn("F", linear=lambda hidden, *weights: hidden)),
        cuda=StandIn("torch.cuda", harmless=True),
        profiler=StandIn("torch.profiler", harmless=True),
        no_grad=StandIn("torch.no_grad", harmless=True),
        inference_mode=StandIn("torch.inference_mode", harmless=True),
    ),
    "transformers": StandIn(
        "transformers",
        AutoConfig=StandIn("AutoConfig", from_pretrained=lambda *_, **__: _MODEL_CONFIG),
        AutoTokenizer=StandIn("AutoTokenizer", from_pretrained=lambda *_, **__: _TOKENIZER),
    ),
    "atexit": StandIn("atexit"),  # Or it would keep every engine alive.
    "triton": StandIn("triton"),
    "flash_attn": StandIn("flash_attn"),
    "safetensors": StandIn("safetensors"),
}
_MODEL_CODE = ("nanovllm.models", "nanovllm.layers", "nanovllm.kernels", "nanovllm.utils.loader")
HEAD = "nanovllm.layers.embed_head"
"""The one layer that runs, because it picks the positions that are sampled."""

_real_import = builtins.__import__


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    if globals and globals.get("__name__", "").partition(".")[0] == "nanovllm":
        target = resolve_name("." * level + name, globals["__package__"])
        root, *path = target.split(".")
        if target.startswith(_MODEL_CODE) and fromlist:
            return StandIn(target)
        if root in _PACKAGES or not (root in sys.modules or find_spec(root)):
            package = _PACKAGES.get(root, StandIn(root))
            return reduce(getattr, path, package) if fromlist else package
    return _real_import(name, globals, locals, fromlist or (), level)


@contextmanager
def standing_in(strict: bool) -> Iterator[None]:
    """Wrap every call into nano-vllm, since a function may import too."""
    before = builtins.__import__, StandIn.strict
    builtins.__import__, StandIn.strict = _import, strict
    try:
        yield
    finally:
        builtins.__import__, StandIn.strict = before
