"""Rewrite the rule catalogue at the end of spec/SPEC.md from the rules' own text."""

import textwrap
from pathlib import Path

from stepcheck_spec.features.catalogue import AMENDED_RULES
from stepcheck_spec.rules.base import Rule
from stepcheck_spec.rules.catalogue import CORE, POLICY

SPEC = Path(__file__).resolve().parent.parent / "spec" / "SPEC.md"
MARK = "<!-- scripts/catalogue.py writes the rest of this file from the rules. -->\n"


def entry(rule: type[Rule]) -> str:
    def wrap(text: str, indent: str = "") -> str:
        return textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)

    def clauses(of: type[Rule]) -> str:
        return "\n".join(wrap(f"- **{name}.** {text}", "  ") for name, text in of.clauses.items())

    summary = wrap(" ".join((rule.__doc__ or "").split()))
    needs = f" It needs the feature `{rule.needs}`." if rule.needs else ""
    exercised = wrap(f"Exercised when {rule.exercised_when}.{needs}")
    amendments = [
        part
        for each in AMENDED_RULES
        if each.id == rule.id
        for part in (wrap(f"{' '.join((each.__doc__ or '').split())}:"), clauses(each))
        if part
    ]
    return "\n\n".join([f"### `{rule.id}`", summary, clauses(rule), exercised, *amendments])


def current_spec() -> str:
    prose, _, _ = SPEC.read_text().partition(MARK)
    sections = ["## Core rules", *map(entry, CORE), "## Policy rules", *map(entry, POLICY)]
    return f"{prose}{MARK}\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    SPEC.write_text(current_spec())
