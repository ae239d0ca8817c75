"""The bugs that vLLM has shipped are live when they are put back."""

from tests.benchmarks.shipped import each_bug_of, flaws


@each_bug_of("vllm")
def test_a_witness_is_live_and_conforms_without_its_edits(part, number):
    assert flaws(part, number) == []
