import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from stepcheck.cli import generate as command
from stepcheck.cli.main import main
from tests.command import stepcheck


@pytest.fixture
def file(tmp_path, prompts):
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(prompts), "utf-8")
    return path


def arguments(model, file, *more):
    given = "--model", model, "--prompts", file, "--max-tokens", 12, "--dtype", "float32", *more
    return ["generate", *map(str, given)]


def run(*given):
    return CliRunner().invoke(main, arguments(*given), catch_exceptions=False)


def refusal(*given):
    result = run(*given)
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    "content",
    [
        b"one\n two \n",
        b"\xef\xbb\xbfone\r\n two \r\n",
        b"\n\none\n \t\n two ",
        b"one\r two \r",
    ],
)
def test_files_as_people_save_them_hold_the_same_prompts(file, content):
    file.write_bytes(content)
    assert list(command.read_prompts(file).values()) == ["one", " two "]


def test_only_real_newlines_split(file):
    prompt = "a\x0bb\x0cc\x1cd\x85e\u2028f\\ng"
    file.write_text(f"\n{prompt}\n", "utf-8")
    assert command.read_prompts(file) == {2: prompt}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no prompts"),
        (b"\xef\xbb\xbf\r\n \n", "has no prompts"),
        (b"tea\ncaf\xe9", "line 2: not UTF-8"),
        ("tea".encode("utf-16"), "line 1: not UTF-8"),
        ("tea".encode("utf-16-le"), "line 1: a NUL byte"),
        (b"a\n" * (command.MAX_PROMPTS + 1), "100,001 prompts, and the limit is 100,000"),
        (b"a" * (command.MAX_PROMPT_CHARACTERS + 1), "line 1: 1,000,001 characters"),
        (b"a" * (command.MAX_FILE_BYTES + 1), "larger than the limit of 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_the_model_is_looked_for(file, content, message):
    file.write_bytes(content)
    assert message in refusal("./no-model", file)


def test_a_missing_file_is_refused(tmp_path):
    assert "No such file" in refusal("./no-model", tmp_path / "missing.txt")
    assert "Is a directory" in refusal("./no-model", tmp_path)


def test_without_torch_it_says_what_to_install(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[torch]'" in refusal("./no-model", file)


def test_other_commands_do_not_pay_for_torch():
    code = "import sys, stepcheck.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_what_the_model_cannot_take_is_refused(checkpoint, file, tmp_path):
    assert "no-model" in refusal(tmp_path / "no-model", file)
    assert "GiB" in refusal(checkpoint, file, "--num-blocks", 10**12)
    file.write_text("short\n\n" + "long " * 60)
    assert refusal(checkpoint, file) == (
        f"error: {file}, line 3: a prompt of 301 tokens and 12 new ones "
        "do not fit in the model's 256 positions"
    )


def test_json_is_one_object_for_each_prompt_and_nothing_else(checkpoint, file, prompts):
    from stepcheck_reference.torch.llm import LLM

    result = run(checkpoint, file, "--json")
    objects = list(map(json.loads, result.stdout.splitlines()))
    completions = LLM(checkpoint).generate(prompts, 12)
    assert [(each["prompt"], each["token_ids"], each["text"]) for each in objects] == [
        (each.prompt, each.token_ids, each.text) for each in completions
    ]
    assert result.stderr.startswith("9 prompts, ")
    assert f" {sum(len(each.token_ids) for each in completions)} out " in result.stderr


def test_the_flags_reach_the_scheduler(checkpoint, file, monkeypatch):
    from stepcheck_reference import Static
    from stepcheck_reference.torch import Sampling
    from stepcheck_reference.torch.llm import LLM
    from stepcheck_spec.records import Config

    seen, make = [], LLM.scheduler
    monkeypatch.setattr(LLM, "scheduler", lambda *given: seen.extend(given) or make(*given))
    file.write_text("Hi\nHo\nHa")
    flags = """--max-batch-tokens 7 --max-batch-requests 2 --block-size 4 --num-blocks 9 --overlap 1
        --no-prefix-cache --draft-tokens 3 --policy static --temperature 0.5 --top-p 0.8 --seed 6"""
    assert run(checkpoint, file, *flags.split()).exit_code == 0
    llm, config, sampling = seen
    switches = {"chunked_prefill": True, "overlap": 1, "draft_tokens": 3}
    assert config == Config(7, 2, 4, 9, 36, **switches, stop_tokens=(1, *range(40, 48)))
    assert (llm.policy, sampling) == (Static, Sampling(0.5, 0.8, 6))


def test_the_defaults_are_those_of_python(checkpoint):
    from attrs import asdict

    from stepcheck_reference.torch.llm import Limits

    given = command.generate.make_context("generate", arguments("model", "file")[1:]).params
    assert asdict(Limits()).items() <= given.items()


def test_text_cannot_steer_a_terminal(checkpoint, file, monkeypatch):
    from stepcheck_reference.torch.text import Tokenizer

    plain = "\n\t[red]café\u3000👩\u200d🔬"
    monkeypatch.setattr(Tokenizer, "decode", lambda *_, **__: "\x1b]0;x\x07\x9b\u202e\r" + plain)
    file.write_text("\x1b[2J")
    assert run(checkpoint, file).stdout == f"> \\x1b[2J\n\\x1b]0;x\\x07\\x9b\\u202e\\r{plain}\n\n"


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (MemoryError(), 2)])
def test_finished_work_is_printed_when_a_run_is_cut_short(
    checkpoint, file, monkeypatch, error, status
):
    from stepcheck_reference.torch import llm

    file.write_text("Hi\n\n" + "\n".join(f"{number} " for number in range(6)))
    whole = run(checkpoint, file, "--json").stdout.splitlines()
    serve = llm.LLM._serve

    def first_prompt_never_ends(*given):
        yield from (each for each in serve(*given) if each[0] != 0)
        raise error

    monkeypatch.setattr(llm.LLM, "_serve", first_prompt_never_ends)
    result = run(checkpoint, file, "--json")
    assert (result.exit_code, result.stdout.splitlines()) == (status, whole[1:])
    assert result.stderr.startswith("Stopped with 6 of 7 prompts done. Lines left: 1.\n")


def test_a_model_with_windows_runs_on_a_window_cache_and_conforms(checkpoint, file, prompts):
    from stepcheck_reference.torch.text import Tokenizer
    from tests.reference.torch.checkpoints import GEMMA, greedy, load_peer, save

    folder, record = file.with_name("gemma"), file.with_name("run.jsonl")
    save(folder, **GEMMA, vocab_size=259, eos_token_id=None, tie_word_embeddings=False)
    shutil.copy(checkpoint / "tokenizer.json", folder)
    peer, encode = load_peer(folder), Tokenizer(folder).encode
    expected = [greedy(peer, encode(prompt), 12) for prompt in prompts]
    flags = "--json", "--block-size", 4, "--max-batch-tokens", 16
    for more in ("--record", record), ("--num-blocks", 16, "--draft-tokens", 1):
        lines = run(folder, file, *flags, *more).stdout.splitlines()
        assert [json.loads(line)["token_ids"] for line in lines] == expected
    assert '"window"' in record.read_text()
    assert "conforms:" in stepcheck("check", record).output
    # 56 positions would hold the longest prompt, but not with a token in flight.
    assert "line 4: a prompt of 42" in refusal(
        folder, file, *flags, "--num-blocks", 14, "--overlap", 2
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_under_torchrun_the_output_appears_once_and_in_order(checkpoint, file):
    flags, record = ("--json", "--device", "cpu", "--max-batch-requests", 2), file.with_name("run")
    launcher = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}".split()
    launcher = [sys.executable, "-m", "torch.distributed.run", *launcher]
    ranks = subprocess.run(
        [*launcher, "-m", "stepcheck", *arguments(checkpoint, file, *flags, "--record", record)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ranks.returncode == 0, ranks.stderr
    assert ranks.stdout == run(checkpoint, file, *flags).stdout
    assert ranks.stderr.count("2 ranks") == 1
    checked = stepcheck("check", record).output
    assert "conforms:" in checked
    assert "dp-step-type" not in checked


@pytest.mark.parametrize(
    "flags",
    [
        "--overlap 1 --temperature 1 --max-batch-tokens 7",
        "--draft-tokens 2 --policy phased",
        "--policy static --max-batch-requests 2",
    ],
)
def test_a_recorded_run_gives_the_same_text_and_conforms(checkpoint, file, prompts, flags):
    record = file.with_name("run.jsonl.gz")
    recorded = run(checkpoint, file, *flags.split(), "--record", record)
    assert recorded.stdout == run(checkpoint, file, *flags.split()).stdout
    checked = stepcheck("check", record).output
    assert f"conforms: {len(prompts)} requests" in checked
    assert "kv-integrity" not in checked
