import re

from scripts.tutorial import TUTORIAL, current_tutorial


def test_the_tables_are_current():
    assert TUTORIAL.read_text() == current_tutorial(), "run scripts/tutorial.py"


def rounds_of(table):
    text = re.findall(r"(?:^\|.*\n)+", TUTORIAL.read_text(), re.MULTILINE)[table]
    head, _, *lines = [line[2:-2].split(" | ") for line in text.splitlines()]
    return [
        (
            {id: int(n) for id, n in re.findall(r"\*\*(\w+)\*\* \w+: (\d+) token", cell["Ran"])},
            dict(re.findall(r"\*\*(\w+)\*\* ([\w-]+)", cell["Left out"])),
            cell["Blocks"],
        )
        for cell in (dict(zip(head, line, strict=True)) for line in lines)
    ]


def test_static_batching_agrees_with_arithmetic():
    """chat has 3 of its 4 tokens to go, at positions 3, 4 and 5: the last two in a second block.

    Then long takes 16 / 4 blocks, and 16 / 8 whole budgets.
    """
    closed = {"long": "batch-closed", "short": "queued"}
    assert rounds_of(1) == [
        ({"chat": 1}, closed, "1/12"),
        ({"chat": 1}, closed, "2/12"),
        ({"chat": 1}, closed, "2/12"),
        ({"long": 8}, {"short": "token-budget"}, "4/12"),
        ({"long": 8}, {"short": "token-budget"}, "4/12"),
    ]


def test_mixed_batches_agree_with_arithmetic():
    """Beside a decode, 16 = 7 + 7 + 2, and only the last chunk leaves room for short."""
    assert rounds_of(2) == [
        ({"chat": 1, "long": 7}, {"short": "token-budget"}, f"{1 + 4}/12"),
        ({"chat": 1, "long": 7}, {"short": "token-budget"}, f"{2 + 4}/12"),
        ({"chat": 1, "long": 2, "short": 3}, {}, f"{2 + 4 + 1}/12"),
        ({"long": 1, "short": 1}, {}, f"{5 + 1}/12"),
        ({"long": 1}, {}, "5/12"),
    ]
