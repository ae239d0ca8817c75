import pytest
import torch
from attrs import evolve

pytest.importorskip("transformers")

from benchmarks import host, throughput

SMALL = evolve(
    throughput.CPU,
    lengths=throughput.even(3, range(3, 30), range(2, 6)),
    max_batch_tokens=16,
    max_batch_requests=2,
)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the benchmark itself is run")
def test_the_three_engines_do_the_same_work(tmp_path, capsys):
    sizes = {"vocab_size": 1000, "hidden_size": 144, "num_hidden_layers": 2}
    model = throughput.save_random_weights(tmp_path, throughput.SMOLLM2_SHAPE | sizes)
    throughput.compare(model, SMALL)
    assert capsys.readouterr().out.count("the same tokens for 3 of 3 requests") == 2


def test_the_host_benchmark_reports_each_case(capsys, monkeypatch):
    monkeypatch.setattr(host, "STEPS", 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    host.main(rows=3, contexts=[20, 40])
    assert capsys.readouterr().out.count("(target 1.30: ") == len(host.CASES)


def test_an_engine_that_stops_early_gets_no_figure():
    with pytest.raises(SystemExit, match="number of tokens"):
        throughput.measure(lambda requests: [[5] for _ in requests], SMALL)
