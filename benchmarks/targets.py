"""How the executor's benchmarks print a figure beside its target."""


def beside(figure: float, target: float, style: str, *, at_most: bool = False) -> str:
    met = figure <= target if at_most else figure >= target
    return f"{style.format(figure)} (target {style.format(target)}: {'met' if met else 'MISSED'})"
