"""Add DeepInfer, with its scheduler compiled for a CPU, to the environment that runs this.

Usage: python build.py VERSION. Nothing from the sdist is run: it is checked, unpacked and compiled.
"""

import hashlib
import io
import os
import shlex
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib import import_module, metadata
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
SHA256 = {"0.1.0": "959b9bd010893b4c6dc60be0dd822e10e7f1ae1e53289233a83741f76c3d681a"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepcheck"
# Python takes most of a step's time, so optimising would only lengthen the build.
COMPILER = [*shlex.split(os.environ.get("CXX") or "g++"), "-std=c++20", "-O0", "-DNDEBUG", "-w"]


def download(version: str) -> bytes:
    """Use pip's own finder and session, for its index, certificates and credentials.

    `pip download` would run the sdist's set-up script, which needs CUDA.
    """
    command = import_module("pip._internal.commands").create_command("download")
    options, _ = command.parse_args([])
    with command.main_context():
        session = command.get_default_session(options)
        finder = command._build_package_finder(options, session, ignore_requires_python=True)
        for candidate in finder.find_all_candidates("deepinfer"):
            if candidate.link.filename == f"deepinfer-{version}.tar.gz":
                response = session.get(candidate.link.url_without_fragment)
                response.raise_for_status()
                return bytes(response.content)
    sys.exit(f"pip's index has no deepinfer-{version}.tar.gz.")


def unpack(version: str, folder: Path) -> Path:
    archive = download(version)
    if (digest := hashlib.sha256(archive).hexdigest()) != SHA256[version]:
        sys.exit(f"deepinfer-{version}.tar.gz has sha256 {digest}, not {SHA256[version]}.")
    root = f"deepinfer-{version}"
    wanted = f"{root}/csrc/", f"{root}/deepinfer/", f"{root}/LICENSE"
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, [file for file in files if file.name.startswith(wanted)])
    return folder / root


def compile_scheduler(source: Path) -> None:
    """Of torch's headers only its copy of pybind11 is read, since ours come first."""
    pybind11 = metadata.distribution("torch").locate_file("torch/include")
    includes = HERE / "include", source / "csrc", pybind11, sysconfig.get_path("include")
    module = source / "deepinfer" / f"_stepcheck{sysconfig.get_config_var('EXT_SUFFIX')}"
    command = [*COMPILER, "-shared", "-fPIC", "-fvisibility=hidden", "-pipe"]
    command += [*(f"-I{folder}" for folder in includes), str(HERE / "binding.cpp"), f"-o{module}"]
    print("Compiling DeepInfer's scheduler", file=sys.stderr)
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        why = error if isinstance(error, OSError) else "see the error above"
        sys.exit(f"Could not compile DeepInfer, which takes g++ 12 or later as CXX: {why}")


def cached_build(version: str) -> Path:
    ours = sorted(path for path in HERE.rglob("*") if path.is_file() and path.suffix != ".pyc")
    inputs = [COMPILER, sysconfig.get_config_var("EXT_SUFFIX"), *map(Path.read_bytes, ours)]
    build = CACHE / f"deepinfer-{version}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "deepinfer.lock"), tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if not build.exists():
            source = unpack(version, Path(scratch))
            compile_scheduler(source)
            source.rename(build)
    return build


def main(version: str) -> None:
    if version not in SHA256:
        sys.exit(f"No hash is pinned for DeepInfer {version}, only for {', '.join(SHA256)}.")
    link = Path(sysconfig.get_path("purelib")) / "stepcheck-deepinfer.pth"
    link.write_text(f"{cached_build(version)}\n")


if __name__ == "__main__":
    main(sys.argv[1])
