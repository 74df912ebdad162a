"""One file with all that the check needs beside a clone, Python, a compiler and a GPU toolkit."""

import json
import lzma
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.real_card.offline import CLONE, MANIFEST, VERSION
from benchmarks.real_card.trimmed import write_trimmed
from billet.engine.child import last_lines
from billet.refusals import FileAccess, SourceUnavailable
from billet.storage import writing_to
from billet.terminal import say
from billet.units import MIB, format_size

_GLIBC = range(17, 29)  # the minor releases whose wheels are taken
# CMake's wheel has three programs of 22 MB that are nearly the same, and this sees across them.
_FILTERS = ({"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 4, "dict_size": 64 * MIB})


def write_bundle(path: Path, python: str, arch: str) -> None:
    if path.is_dir():
        raise FileAccess(f"{path} is a folder.", "Give the name of a file.", path=str(path))
    with (
        writing_to(path.parent),
        tempfile.TemporaryDirectory(dir=path.parent) as temporary,
        ThreadPoolExecutor() as pool,
    ):
        folder, packed = Path(temporary, "bundle"), Path(temporary, "packed")
        folder.mkdir()
        say(f"Packing the engine's source, and the wheels for Python {python} on {arch}")
        trimmed = pool.submit(write_trimmed, folder)
        for wheel in _download(Path(temporary, "wheels"), python, arch):
            _store(wheel, folder / wheel.name)
        manifest = {"version": VERSION, "python": python, "arch": arch}
        (folder / MANIFEST).write_text(json.dumps(manifest))
        with (
            lzma.open(packed, "wb", filters=_FILTERS) as stream,
            tarfile.open(fileobj=stream, mode="w|") as tar,
        ):
            for file in (folder / MANIFEST, *sorted(folder.glob("*.whl"))):
                tar.add(file, file.name)
            tar.add(trimmed.result(), trimmed.result().name)
        packed.replace(path)
    say(f"Wrote {path} ({format_size(path.stat().st_size)})")


def _download(folder: Path, python: str, arch: str) -> list[Path]:
    """Wheels alone, so pip runs nothing that it fetches."""
    needs = tomllib.loads((CLONE / "pyproject.toml").read_text())["project"]["dependencies"]
    platforms = [f"manylinux2014_{arch}", *(f"manylinux_2_{minor}_{arch}" for minor in _GLIBC)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    options = [
        "--dest",
        folder,
        "--python-version",
        python,
        *(f"--platform={p}" for p in platforms),
    ]
    done = subprocess.run([*pip, *options, *needs], capture_output=True, text=True)
    if done.returncode:
        raise SourceUnavailable(
            f"Could not fetch the wheels for Python {python}: {last_lines(done.stderr)}",
            "Check --python, the network and pip's index (`pip config list`).",
        )
    return list(folder.glob("*.whl"))


def _store(wheel: Path, target: Path) -> None:
    """The same files without zip's compression, which would leave xz nothing to do."""
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(target, "w") as stored:
        for member in source.infolist():
            stored.writestr(member, source.read(member), zipfile.ZIP_STORED)
