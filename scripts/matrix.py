"""Rewrite the table in docs/reference/conformance.md from the reports of real runs.

Usage: python scripts/matrix.py "vLLM 0.35.0=path/to/report.json" ...
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/conformance.md"
CELLS = {"fail": "**fail**", "known": "**known**", "not-applicable": "", "not-exercised": "?"}


def table(reports: dict[str, Any]) -> str:
    runs = reports.values()
    rows = [["Rule", *reports], ["---"] * (1 + len(reports))]
    for rule in next(iter(runs))["rules"]:
        verdicts = [report["rules"][rule]["verdict"] for report in runs]
        rows.append([f"`{rule}`", *(CELLS.get(verdict, verdict) for verdict in verdicts)])
    rows += [[key.title(), *(f"{run[key]:,}" for run in runs)] for key in ("scenarios", "steps")]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    pairs = [argument.split("=", 1) for argument in sys.argv[1:]] or sys.exit(__doc__)
    text = table({label: json.loads(Path(path).read_text()) for label, path in pairs})
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: text, PAGE.read_text(), count=1))
