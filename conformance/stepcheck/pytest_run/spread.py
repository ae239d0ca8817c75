"""A search spread over xdist workers that share no file system, as with `--tx ssh=...`.

Such workers cannot take each other's jobs, so each has a fixed part. They may not have the user's
stored scenarios either, and a gate that silently played none would be laxer. So the controller
sends those along, and it alone judges the whole and writes the files.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from attrs import evolve

from stepcheck.failures.saved import SavedFailures
from stepcheck.search.results import Results
from stepcheck.search.settings import Settings


def is_spread(gateways: Sequence[str]) -> bool:
    """`-n` makes plain `popen` gateways, which all start in the controller's folder."""
    return any(each.rpartition("*")[2] != "popen" for each in gateways)


def pack(settings: Settings) -> dict[str, bytes]:
    """The files that a run reads, by their place in a worker's own folder."""
    return {place.as_posix(): path.read_bytes() for place, path in _files(settings)}


def unpack(files: dict[str, bytes], settings: Settings, folder: Path) -> Settings:
    """A worker's settings, which point into `folder`."""
    own = evolve(
        settings,
        home=folder / "conformance",
        baseline=folder / "baseline",
        folder=folder / "report",
        is_a_part=True,
    )
    places = {"scenarios": own.own_corpus, "baseline": folder / "baseline"}
    for name, content in files.items():
        kind, _, rest = name.partition("/")
        path = places.get(kind, own.saved_failures) / rest
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return own


def brought_home(results: Results, settings: Settings) -> Results:
    """The merged results, with the controller's paths. Their failures are saved there."""
    saved = SavedFailures(results.engine, settings.folder, settings.saved_failures)
    for finding in results.totals.findings.values():
        saved.keep(finding)
    if results.baseline and settings.baseline:
        return evolve(results, baseline=evolve(results.baseline, folder=settings.baseline))
    return results


def _files(settings: Settings) -> Iterator[tuple[Path, Path]]:
    folders = {
        "scenarios": settings.own_corpus,
        "baseline": settings.baseline,
        "saved": settings.saved_failures,
    }
    for kind, folder in folders.items():
        for path in filter(Path.is_file, folder.rglob("*")) if folder else ():
            yield Path(kind, path.relative_to(folder or "")), path
