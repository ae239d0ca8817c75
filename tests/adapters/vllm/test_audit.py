"""`stepcheck audit`, on lines as they stand in deployments. The models are a config.json each."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.vllm import VLLM
from tests.command import stepcheck

if version("vllm") != "0.35.0":
    pytest.skip("the audit needs vLLM 0.35.0", allow_module_level=True)

from stepcheck_adapters.vllm.serving.line import read_line

LLAMA = {"model_type": "llama", "max_position_embeddings": 32768}
MODELS = {
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 4096},
    "qwen": LLAMA | {"sliding_window": 4096, "use_sliding_window": False},
    "gemma": {
        "model_type": "gemma3",
        "vision_config": {},
        "text_config": {"model_type": "gemma3_text", "sliding_window": 512, "eos_token_id": [1, 2]},
    },
    "hybrid": LLAMA | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*M"},
    "experts": LLAMA | {"num_local_experts": 8},
    "whisper": {"model_type": "whisper", "is_encoder_decoder": True},
    "bert": {"architectures": ["BertModel"]},
    "glm": LLAMA | {"architectures": ["ChatGLMModel"]},
    "llava": LLAMA | {"vision_config": {}},
    "listed": [],
}
BUDGET = "--max-num-batched-tokens 4096"
NGRAM = '{"method":"ngram","num_speculative_tokens":1}'


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in MODELS.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config))
    Path("empty").mkdir()


def audit(line, *flags):
    return stepcheck("audit", "--time=1", *flags, "--", *line.split())


def read(line):
    return read_line(f"vllm serve {line}".split())


def test_a_plain_llama_is_not_affected_and_what_is_unchecked_is_named():
    result = audit(f"vllm serve llama {BUDGET} --port 8001 --enable-lora")
    assert (result.exit_code, result.output.split(" in ")[0]) == (0, "Nothing found")
    assert "--enable-lora" in result.output
    assert "--port" not in result.output


def test_priority_with_a_threshold_is_affected_at_the_line_s_own_sizes():
    Path("serve.yaml").write_text("scheduling-policy: priority\nlong-prefill-token-threshold: 1024")
    result = audit(f"vllm serve llama {BUDGET} --config serve.yaml", "--json")
    assert result.exit_code == 1, result.output
    [defect] = json.loads(result.stdout)["defects"]
    assert defect["name"] == "vllm-0.35.0-unwritten-prefix-hit"
    assert "--long-prefill-token-threshold 1024" in defect["deciding_flags"]
    assert defect["avoided_by"] == "--long-prefill-token-threshold 0"
    scenario = scenario_file.from_json(defect["scenario"])
    assert (scenario.config.block_size, scenario.config.max_batch_tokens) == (16, 4096)
    assert play(VLLM, scenario).violation.rule == "kv-integrity"


@pytest.mark.parametrize(("seats", "status"), [(256, 1), (3, 0)])
def test_a_large_pool_counts_as_full_if_the_seats_can_fill_it(seats, status):
    flags = "--scheduling-policy priority --long-prefill-token-threshold 1024"
    pool = f"--num-gpu-blocks-override 20000 --max-num-seqs {seats}"
    result = audit(f"vllm serve llama {BUDGET} {flags} {pool}")
    assert result.exit_code == status, result.output


def test_an_item_that_only_the_front_end_accepts_is_tried():
    result = audit("vllm serve llava --max-num-batched-tokens 512 --encoder-cache-size 4096")
    assert "item-over-budget-stall" in result.output
    assert "--encoder-cache-size 4096" in result.output


def test_no_flag_is_said_to_avoid_a_defect_that_shows_without_it():
    push = '{"kv_connector":"NixlPushConnector","kv_role":"kv_consumer"}'
    result = audit(f"vllm serve llama --max-model-len 2048 --kv-transfer-config {push}", "--json")
    defects = {each["name"]: each for each in json.loads(result.stdout)["defects"]}
    leak = defects["vllm-0.35.0-push-abort-leak"]
    assert leak["avoided_by"] is None
    assert "aborted at step" in leak["traffic"][0]


def test_a_multi_connector_stands_for_its_parts():
    parts = [{"kv_connector": name} for name in ("NixlConnector", "OffloadingConnector", "Theirs")]
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    multi["kv_connector_extra_config"] = {"connectors": parts}
    line = read(f"llama --kv-transfer-config {json.dumps(multi, separators=(',', ':'))}")
    assert (line.engine, line.unchecked) == ("vllm-nixl", ("--kv-transfer-config: Theirs",))
    assert line.config.prefill_ranks and line.config.host_blocks


def test_the_model_decides_as_well_as_the_flags():
    line = f"--speculative-config {NGRAM} --no-enable-prefix-caching"
    result = audit(f"vllm serve hybrid {line}")
    assert result.exit_code == 1, result.output
    assert "vllm-0.35.0-padded-first-token-state" in result.output
    assert "the model's recurrent layers" in result.output
    assert audit(f"vllm serve llama {line}").exit_code == 0


@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("llama", []),
        ("qwen", []),
        ("glm", []),
        ("mistral", ["window"]),
        ("mistral --disable-sliding-window", []),
        ("gemma", ["full", "window"]),
        ("hybrid", ["full", "state"]),
    ],
)
def test_the_caches_are_the_model_s(line, kinds):
    assert [cache.kind for cache in read(line).config.caches] == kinds


def test_flags_become_features():
    assert "media" in read("gemma").features
    assert "media" not in read("gemma --language-model-only").features
    assert "media" not in read('llava --limit-mm-per-prompt {"image":0}').features
    assert "media" in read('llava --limit-mm-per-prompt {"audio":0}').features
    assert [read(f"{name} -dp 4").config.ranks for name in ("llama", "experts")] == [1, 2]
    assert read("llama --num-gpu-blocks-override 5000").config.num_blocks == 4999
    assert read("llama --kv-offloading-size 8").engine == "vllm-offload"
    other = read('llama --kv-transfer-config {"kv_connector":"Theirs","kv_role":"kv_both"}')
    assert (other.engine, other.unchecked) == ("vllm", ("--kv-transfer-config: Theirs",))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("llama --port 1", "the whole line"),
        ("vllm serve llama --no-such-flag", "--no-such-flag"),
        ("vllm serve llama --max-num-seqs many", "many"),
        ("vllm serve llama --config absent.yaml", "absent.yaml"),
        ("vllm serve empty", "config.json of empty"),
        ("vllm serve listed", "not a JSON object"),
        ("vllm serve whisper", "not covered"),
        ("vllm serve llama --runner pooling", "pooling"),
        ("vllm serve bert", "pooling"),
        ("vllm serve llama --scheduler-cls my.Scheduler", "plug-in"),
        ("vllm serve llama --num-gpu-blocks-override 8", "would not start"),
    ],
)
def test_no_verdict_is_status_2_with_the_cause(line, cause):
    result = audit(line)
    assert (result.exit_code, cause in result.output) == (2, True), result.output
