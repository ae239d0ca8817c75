"""What the catalogue says about one bug, and the words in which an edit is written."""

import inspect
import textwrap
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from attrs import frozen

from stepcheck_adapters.patches import Patch
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.scenario import Scenario


class Host(NamedTuple):
    """The release that a bug is put back into, and the adapter that drives it."""

    package: str
    release: str
    adapter: str
    """As `module:Class`. A family may name its own, with `VLLM._replace(adapter=...)`."""

    def is_installed(self) -> bool:
        try:
            return version(self.package).partition("+")[0] == self.release
        except PackageNotFoundError:
            return False


VLLM = Host("vllm", "0.35.0", "stepcheck_adapters.vllm:VLLM")
VLLM_OFFLOAD = VLLM._replace(adapter="stepcheck_adapters.vllm:VLLMOffload")
VLLM_NIXL = VLLM._replace(adapter="stepcheck_adapters.vllm:VLLMNixl")
SGLANG = Host("sglang", "1.0.1", "stepcheck_adapters.sglang:SGLang")
TRANSFORMERS = Host("transformers", "5.27.1", "stepcheck_adapters.transformers:Transformers")


class Before(NamedTuple):
    """Put `code` above the line of `module:Class.method` that begins with `words`."""

    function: str
    words: str
    code: str

    def as_patch(self) -> Patch:
        """It reads the engine's source, to indent the code as that line is."""
        module, _, path = self.function.partition(":")
        *classes, name = path.split(".")
        source, at = inspect.getsource(import_module(module)), 0
        for landmark in (*(f"class {each}" for each in classes), f"def {name}(", f" {self.words}"):
            if (at := source.find(landmark, at)) < 0:
                raise AdapterError(f"{self.function} does not have {landmark!r}")
        margin = source[source.rindex("\n", 0, at) + 1 : at + 1]
        if margin.strip():
            raise AdapterError(f"no line of {self.function} begins with {self.words!r}")
        lines = [*textwrap.dedent(self.code).strip().splitlines(), self.words]
        return Patch(self.function, self.words, f"\n{margin}".join(lines))


def instead(function: str, mended: str, faulty: str) -> Patch:
    """Replace one expression by another, and trigger the canary where their values differ."""
    return Patch(function, mended, f"canary.instead({mended}, {faulty})")


def without(function: str, statement: str) -> Patch:
    """Take out a statement, and trigger the canary where it would have run."""
    return Patch(function, statement, "canary(True)")


@frozen(kw_only=True)
class Bug:
    name: str
    host: Host
    upstream: str = "invented"
    """The thread that describes it, or the releases between which the source was mended."""
    summary: str
    edits: tuple[Patch | Before, ...]
    """Their code can name `canary`, a `Canary`, and at least one must call it."""
    witness: Scenario
    """It triggers the bug, and conforms without the edits."""
    breaks: str | None
    """The rule that the witness breaks. None for a bug that no rule is known to see."""
