import json
import shutil

import pytest

pytest.importorskip("torch")

import torch

from stepcheck_reference import Mixed, Phased, Scheduler, Static
from stepcheck_reference.torch import ModelError, Sampling
from stepcheck_reference.torch.llm import LLM, FitError, Limits, _step
from stepcheck_reference.torch.text import Tokenizer
from tests.reference.torch.support import record_captures
from tests.reference.toys import request, start

MAX_TOKENS = 24
TIGHT = {"max_batch_tokens": 16, "max_batch_requests": 4, "block_size": 4, "num_blocks": 18}


class Watched(LLM):
    """It keeps the batches of its last call."""

    def scheduler(self, config, sampling):
        scheduler = super().scheduler(config, sampling)
        self.batches, run = [], scheduler.executor.run
        scheduler.executor.run = lambda batch: self.batches.append(batch) or run(batch)
        return scheduler


@pytest.fixture(scope="module")
def peer(checkpoint):
    """What transformers gives for one prompt alone."""
    transformers = pytest.importorskip("transformers")
    model = transformers.LlamaForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)

    def peer(prompt, chat=False):
        if chat:
            turn = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        else:
            ids = tokenizer(prompt)["input_ids"]
        tokens = model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids)),
            max_new_tokens=MAX_TOKENS,
            do_sample=False,
        )
        new = tokens[0, len(ids) :].tolist()
        return len(ids), new, tokenizer.decode(new, skip_special_tokens=True)

    return peer


@pytest.fixture(scope="module")
def expected(peer, prompts):
    return list(map(peer, prompts))


def results(completions):
    return [(each.prompt_tokens, each.token_ids, each.text) for each in completions]


@pytest.mark.parametrize(
    ("policy", "limits"),
    [
        (Mixed, {}),
        (Mixed, TIGHT | {"overlap": 2}),
        (Mixed, TIGHT | {"overlap": 1, "draft_tokens": 3}),
        (Mixed, {"max_batch_requests": 1, "prefix_cache": False, "draft_tokens": 3}),
        (Phased, TIGHT),
        (Static, TIGHT),
    ],
)
def test_greedy_tokens_are_those_of_transformers(checkpoint, prompts, expected, policy, limits):
    llm = LLM(checkpoint, dtype=torch.float32, limits=Limits(**limits), policy=policy)
    completions = llm.generate(prompts, MAX_TOKENS)
    assert results(completions) == expected
    assert [each.prompt for each in completions] == prompts
    stops = {each.token_ids[-1] for each in completions if each.finish == "stop"}
    assert len(stops) > 1
    assert {len(each.token_ids) for each in completions if each.finish == "length"} == {MAX_TOKENS}


def test_chat_prompts_are_those_of_transformers(checkpoint, prompts, peer):
    completions = LLM(checkpoint, dtype=torch.float32).generate(prompts, MAX_TOKENS, chat=True)
    assert results(completions) == [peer(prompt, chat=True) for prompt in prompts]


@pytest.mark.parametrize(("limits", "preempts"), [({}, False), (TIGHT, True)])
def test_the_default_pool_never_preempts_and_a_tight_one_does(
    checkpoint, prompts, limits, preempts
):
    llm = Watched(checkpoint, limits=Limits(**limits, prefix_cache=False))
    llm.generate(prompts, MAX_TOKENS)
    starts = sum(row.start == 0 for batch in llm.batches for row in batch.rows)
    assert (starts > len(prompts)) == preempts


def test_a_second_stop_token_among_drafts_ends_the_request():
    scheduler, _ = start(Scheduler, draft_tokens=2, stop_tokens=(1, 103))
    scheduler.submit(request("a", 2, 20))
    news = [_step(scheduler) for _ in range(3)]
    assert news == [[("a", [102], False)], [("a", [103], True)], []]
    assert scheduler.idle


def test_samples_follow_the_seed_and_not_the_batching(checkpoint, prompts):
    def sample(seed, **limits):
        llm = LLM(checkpoint, dtype=torch.float32, limits=Limits(**limits))
        return results(llm.generate(prompts, 8, sampling=Sampling(1.0, 0.9, seed)))

    assert sample(1) == sample(1, **TIGHT) != sample(2)


def test_a_sample_does_not_depend_on_the_other_prompts(checkpoint, prompts):
    def sample(texts):
        return results(LLM(checkpoint).generate(texts, 8, sampling=Sampling(1.0, 0.9, 1)))

    [alone] = sample(prompts[1:2])
    _, first, repeat = sample([prompts[0], prompts[1], prompts[1]])
    assert alone == first != repeat


def test_completions_stream_before_the_end_and_progress_only_rises(checkpoint, prompts):
    shares = []
    llm = LLM(checkpoint, limits=Limits(max_batch_requests=2))
    stream = llm.stream(prompts, MAX_TOKENS, progress=shares.append)
    next(stream)
    assert 0 < shares[-1] < 1
    assert len(list(stream)) == len(prompts) - 1
    assert shares == sorted(shares)
    assert shares[-1] == 1


@pytest.mark.parametrize(
    ("limits", "room"),
    [({}, 256), ({"num_blocks": 5, "block_size": 4}, 20)],
)
def test_a_prompt_may_fill_the_room_but_not_pass_it(checkpoint, limits, room):
    llm = LLM(checkpoint, limits=Limits(**limits))
    prompts = ["a", "b" * (room - 3)]
    assert llm.generate(prompts, 2)[1].prompt_tokens == room - 2
    with pytest.raises(FitError, match=r"prompts\[1\]: a prompt of \d+ tokens and 3 new ones"):
        llm.generate(prompts, 3)


def test_a_second_call_captures_nothing_and_finds_the_prefixes_of_the_first(
    checkpoint, prompts, expected, monkeypatch
):
    captures = record_captures(monkeypatch)
    llm = Watched(checkpoint, dtype=torch.float32, limits=Limits(max_batch_tokens=64))
    llm.generate(prompts[:1], 2, sampling=Sampling(1.0))
    before = len(captures)
    assert results(llm.generate(prompts, MAX_TOKENS)) == expected
    assert len(captures) == before > 0
    assert llm.batches[0].rows[0].start == 32
    assert len(set(map(id, llm.batches))) == len(llm.batches), "an override was applied twice"


def test_calls_may_be_abandoned_or_interleaved(checkpoint, prompts, expected):
    llm = LLM(checkpoint, dtype=torch.float32, limits=Limits(**TIGHT, overlap=1))
    llm.generate(prompts, MAX_TOKENS)
    abandoned = llm.stream(prompts[::-1], MAX_TOKENS)
    next(abandoned)
    abandoned.close()
    streams = llm.stream(prompts, MAX_TOKENS), llm.stream(prompts[::-1], MAX_TOKENS)
    forwards, backwards = zip(*zip(*streams, strict=True), strict=True)
    assert results(forwards) == results(backwards[::-1]) == expected
    assert results(llm.generate(prompts, MAX_TOKENS)) == expected


def test_a_short_prompt_completes_before_a_long_one_ahead_of_it(checkpoint, prompts, expected):
    order = [
        index for index, _ in LLM(checkpoint, dtype=torch.float32).as_completed(prompts, MAX_TOKENS)
    ]
    assert order == sorted(range(len(prompts)), key=lambda index: len(expected[index][1]))
    assert order != sorted(order)


def test_prompts_are_a_list(checkpoint):
    llm = LLM(checkpoint)
    assert llm.generate([], 1) == []
    with pytest.raises(TypeError, match="not one string"):
        llm.generate("Hi", 1)


def tokenizer_with(checkpoint, folder, **settings):
    shutil.copy(checkpoint / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder)


def test_special_tokens_come_from_either_file_or_are_missed_by_name(checkpoint, tmp_path):
    settings = {
        "chat_template": "{{ bos_token }}{{ messages[0].content }}",
        "tokenizer_class": "LlamaTokenizer",
    }
    with pytest.raises(ModelError, match="it uses bos_token"):
        tokenizer_with(checkpoint, tmp_path, **settings).encode("Hi", chat=True)
    (tmp_path / "special_tokens_map.json").write_text('{"bos_token": {"content": "<s>"}}')
    tokenizer = tokenizer_with(checkpoint, tmp_path, **settings)
    assert tokenizer.encode("Hi", chat=True) == tokenizer.encode("Hi")


def test_a_sentencepiece_completion_keeps_its_leading_space(checkpoint, tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = shutil.copytree(checkpoint, tmp_path / "model")
    words = Tokenizer(models.WordLevel({f"▁w{id}": id for id in range(259)}))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words.save(str(folder / "tokenizer.json"))
    [completion] = LLM(folder).generate(["w5 w6"], 3)
    assert completion.text == "".join(f" w{id}" for id in completion.token_ids)


def test_older_files_keep_the_template_among_the_settings(checkpoint, tmp_path):
    source = "{{ bos_token }}[{{ messages[0].content }}]"
    for template in source, [{"name": "default", "template": source}]:
        tokenizer = tokenizer_with(
            checkpoint, tmp_path, chat_template=template, bos_token={"content": "<s>"}
        )
        assert tokenizer.encode("{{ 1 }}", chat=True) == tokenizer.encode("[{{ 1 }}]")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% if %}", "cannot use the chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_bad_template_matters_only_to_chat(checkpoint, tmp_path, template, message):
    tokenizer = tokenizer_with(checkpoint, tmp_path, chat_template=template)
    assert tokenizer.decode(tokenizer.encode("Hello there")) == "Hello there"
    with pytest.raises(ModelError, match=message):
        tokenizer.encode("Hi", chat=True)
