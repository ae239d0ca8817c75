"""`stepcheck generate`: the reference scheduler, serving a real model."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from attrs import asdict

from stepcheck.cli.bar import bar
from stepcheck.cli.options import finite, record_option
from stepcheck.files.errors import InputError, printable
from stepcheck.files.outputs import RECORDING, check_outputs
from stepcheck.recording.lines import Header
from stepcheck.recording.live import RecordedScheduler
from stepcheck.recording.writing import recording
from stepcheck_adapters.reference import PhasedReference, Reference, StaticReference
from stepcheck_reference import Mixed, Phased, Policy, Scheduler, Static
from stepcheck_spec.engine import Engine
from stepcheck_spec.records import Config, Finish
from stepcheck_spec.rules.base import count

if TYPE_CHECKING:
    from stepcheck_reference.torch.llm import LLM, Completion

MAX_FILE_BYTES = 16 * 2**20
MAX_PROMPTS = 100_000
MAX_PROMPT_CHARACTERS = 1_000_000
MOST_LINES_NAMED = 10

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_EXTRA = "torch", "huggingface_hub", "jinja2", "safetensors", "tokenizers"
_POLICIES: dict[str, tuple[Callable[[], Policy], type[Engine]]] = {
    "mixed": (Mixed, Reference),
    "phased": (Phased, PhasedReference),
    "static": (Static, StaticReference),
}
"""Each with the adapter whose profile a recording declares."""
_DTYPES = click.Choice(["float32", "bfloat16", "float16"], case_sensitive=False)
_POSITIVE = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option("--model", required=True, metavar="ID", help="A Hugging Face id, or a folder.")
@click.option("--prompts", required=True, type=Path, metavar="FILE", help="One prompt per line.")
@click.option("--max-tokens", required=True, type=_POSITIVE, help="New tokens for each prompt.")
@click.option("--dtype", type=_DTYPES, help="Of the weights and the cache.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="By default, a GPU if any.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per prompt.")
@click.option("--chat", is_flag=True, help="Put each prompt in the model's chat template.")
@click.option(
    "--temperature", default=0.0, type=click.FloatRange(min=0), callback=finite, help="0: greedy."
)
@click.option(
    "--top-p",
    default=1.0,
    type=click.FloatRange(0, 1, min_open=True),
    callback=finite,
    help="Sample among the likeliest tokens that add up to this.",
)
@click.option("--seed", default=0, type=click.IntRange(0, 2**32 - 1), help="For sampling.")
@click.option(
    "--policy",
    default="mixed",
    type=click.Choice(list(_POLICIES), case_sensitive=False),
    help="What a step's budget is spent on.",
)
@click.option("--max-batch-tokens", type=_POSITIVE, help="A step's budget. By default, by device.")
@click.option("--max-batch-requests", type=_POSITIVE, help="Seats. By default, by device.")
@click.option("--block-size", default=16, type=_POSITIVE, help="Positions in a cache block.")
@click.option("--num-blocks", type=_POSITIVE, help="The pool. By default, by free memory.")
@click.option("--prefix-cache/--no-prefix-cache", default=True, help="Share equal prefixes.")
@click.option(
    "--draft-tokens", default=0, type=click.IntRange(0, 64), help="Prompt-lookup drafts per step."
)
@click.option(
    "--overlap", type=click.IntRange(0, 8), help="Batches launched ahead. By default 1 on a GPU."
)
@record_option
def generate(
    model: str,
    prompts: Path,
    max_tokens: int,
    dtype: str | None,
    device: str | None,
    as_json: bool,
    chat: bool,
    temperature: float,
    top_p: float,
    seed: int,
    policy: str,
    record: Path | None,
    **limits: Any,
) -> None:
    """Complete each line of a file with a Llama, Mistral, Qwen or Gemma model.

    Under torchrun each process is a rank. The limits are those of one rank.
    """
    lines = read_prompts(prompts)
    check_outputs([(record, RECORDING)], prompts)
    _require_extra()

    import torch
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from stepcheck_reference.torch import ModelError, Sampling
    from stepcheck_reference.torch.distributed import RankError, join
    from stepcheck_reference.torch.llm import LLM, FitError, Limits

    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch finds no GPU")
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        disable_progress_bars()
    launched = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    new_policy, adapter = _POLICIES[policy]
    files = ExitStack()

    class Recorded(LLM):
        def scheduler(self, config: Config, sampling: Sampling) -> Scheduler:
            assert record
            header = Header.of(model, config, adapter.largest_request(config), adapter.profile)
            write = None if self.rank else files.enter_context(recording(record, header))
            return RecordedScheduler(super().scheduler(config, sampling), write)

    try:
        with files, join(device) if launched else nullcontext() as group:
            llm = (Recorded if record else LLM)(
                model,
                dtype=getattr(torch, dtype) if dtype else None,
                device=device,
                limits=Limits(**limits),
                policy=new_policy,
                group=group,
            )
            sampling = Sampling(temperature=temperature, top_p=top_p, seed=seed)
            _serve(llm, lines, max_tokens, as_json, chat=chat, sampling=sampling)
    except FitError as error:
        place = "" if error.index is None else f"{prompts}, line {list(lines)[error.index]}: "
        raise InputError(place + error.reason) from error
    except (ModelError, RankError) as error:
        raise InputError(" ".join(str(error).splitlines())) from error


def read_prompts(path: Path) -> dict[int, str]:
    """The lines that are not blank, by number. Their spaces are kept: a model sees them."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        # As bytes, only LF, CRLF and CR end a line. As text, a form feed or U+2028 would too.
        lines = {}
        for number, line in enumerate(content.splitlines(), 1):
            if (prompt := line.decode("utf-8-sig")).strip():
                lines[number] = prompt
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from error
    _check(path, lines)
    return lines


def _check(path: Path, lines: dict[int, str]) -> None:
    if not lines:
        raise InputError(f"{path} has no prompts: write one on each line")
    if len(lines) > MAX_PROMPTS:
        raise InputError(f"{path} has {len(lines):,} prompts, and the limit is {MAX_PROMPTS:,}")
    for number, prompt in lines.items():
        if "\0" in prompt:
            raise InputError(f"{path}, line {number}: a NUL byte; save the file as UTF-8 text")
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            size = f"{len(prompt):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}"
            raise InputError(f"{path}, line {number}: {size}")


def _require_extra() -> None:
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise InputError(
            f"generate needs {', '.join(missing)}: in a checkout of stepcheck, "
            "pip install '.[torch]'"
        )


def _serve(
    llm: "LLM", lines: dict[int, str], max_tokens: int, as_json: bool, **options: Any
) -> None:
    """Every rank serves, and the first one speaks."""
    prompts = list(lines.values())
    if llm.rank:
        llm.generate(prompts, max_tokens, **options)
        return
    started = time.perf_counter()
    done: dict[int, Completion] = {}
    printed = 0

    def echo(completion: "Completion") -> None:
        click.echo(json.dumps(asdict(completion)) if as_json else _as_text(completion))

    try:
        with bar(count(len(prompts), "prompt"), total=1) as show:
            for index, completion in llm.as_completed(
                prompts, max_tokens, progress=show, **options
            ):
                done[index] = completion
                while printed in done:
                    with show.hidden():
                        echo(done[printed])
                        printed += 1
    except BrokenPipeError:
        raise  # Nobody is reading any more.
    except BaseException:
        # After Ctrl-C or an error, finished work must not be lost behind a prompt that is not.
        for index in sorted(index for index in done if index >= printed):
            echo(done[index])
        if done:
            click.echo(_cut_short(list(lines), done), err=True)
        raise
    click.echo(_summary(llm, list(done.values()), time.perf_counter() - started), err=True)


def _cut_short(line_numbers: list[int], done: Collection[int]) -> str:
    missing = [str(line) for index, line in enumerate(line_numbers) if index not in done]
    text = f"Stopped with {len(done):,} of {count(len(line_numbers), 'prompt')} done."
    if missing:
        more = len(missing) - MOST_LINES_NAMED
        text += f" Lines left: {', '.join(missing[:MOST_LINES_NAMED])}"
        text += f" and {more:,} more." if more > 0 else "."
    return text


def _as_text(completion: "Completion") -> str:
    """Spell out what could steer a terminal. Tabs, joiners and wide spaces are ordinary text."""
    text = f"> {completion.prompt}\n{completion.text}\n"
    return _CONTROLS.sub(lambda control: printable(control[0]), text)


def _summary(llm: "LLM", completions: list["Completion"], seconds: float) -> str:
    read = sum(each.prompt_tokens for each in completions)
    written = sum(len(each.token_ids) for each in completions)
    cut = sum(each.finish == Finish.LENGTH for each in completions)
    dtype = str(llm.model.dtype).removeprefix("torch.")
    return (
        f"{count(len(completions), 'prompt')}, {count(read, 'token')} in, {written} out "
        f"in {seconds:.1f} s: {written / seconds:.1f} tokens/s "
        f"({llm.model.device.type}, {dtype}, {count(llm.ranks, 'rank')}). "
        f"{cut} cut off by --max-tokens."
    )
