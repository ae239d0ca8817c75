import pytest

torch = pytest.importorskip("torch")

from benchmarks import attention  # noqa: E402


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_on_a_cpu_it_checks_outputs_and_claims_nothing(capsys):
    attention.main("cpu")
    printed = capsys.readouterr().out
    assert "decode: paged, sdpa, flex agree" in printed
    assert "prefill: paged, flash agree" in printed
    assert "target" not in printed


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_output_is_not_timed(monkeypatch, factor):
    real = attention.paged_attention
    monkeypatch.setattr(attention, "paged_attention", lambda *inputs: real(*inputs) * factor)
    with pytest.raises(SystemExit, match="paged is wrong"):
        attention.main("cpu")


def test_each_figure_stands_beside_its_target():
    decode = attention.Shape("a megabyte", 4, 2, 125, [(1, 600), (1, 400)])
    assert "80% (target 85%: MISSED)" in attention.report_decode(decode, {"paged": 1.0}, 1.25e6)
    # We work on 6 + 3 pairs, and a peer that pads on 6 + 6.
    prefill = attention.Shape("ragged", 4, 2, 16, [(3, 3), (2, 2)])
    times = {"paged": 1.0, "flash": 2.0, "cudnn": 1.0}
    assert "75% (target 70%: met)" in attention.report_prefill(prefill, times)
