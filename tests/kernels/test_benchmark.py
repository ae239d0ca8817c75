import pytest

torch = pytest.importorskip("torch")

from benchmarks import attention  # noqa: E402


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_on_a_cpu_it_checks_outputs_and_claims_nothing(capsys):
    attention.main("cpu")
    printed = capsys.readouterr().out
    assert printed.count("paged, sdpa, sdpa grouped, flex agree") == 2
    assert "target" not in printed


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_output_is_not_timed(monkeypatch, factor):
    real = attention.paged_attention
    monkeypatch.setattr(attention, "paged_attention", lambda *inputs: real(*inputs) * factor)
    with pytest.raises(SystemExit, match="paged is wrong"):
        attention.main("cpu")


def test_each_target_has_its_own_verdict():
    shape = attention.Shape("a megabyte", 4, 2, 125, [600, 400])
    report = attention.report(shape, {"paged": 1.0, "sdpa": 2.0, "flex": 0.9}, 1.25e6)
    assert "80% of the copy bandwidth (target met)" in report
    assert "0.90 times the best peer's speed (target MISSED)" in report
