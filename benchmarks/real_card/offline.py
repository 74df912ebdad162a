"""From a bundle to a running check. Nothing is installed yet, so this has only Python's library."""

import hashlib
import json
import lzma
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

CLONE = Path(__file__).absolute().parents[2]
PYTHON = "{}.{}".format(*sys.version_info)
VERSION, MANIFEST = 1, "bundle.json"

_WRITE = f"--write-bundle FILE --python {PYTHON} --arch {platform.machine()}"


def enter(bundle: Path, folder: Path) -> bool:
    """Make an environment from `bundle` in `folder`, once. Whether this process is outside it."""
    home = folder / "environment"
    try:
        with bundle.open("rb") as file:
            made_from = f"{hashlib.file_digest(file, 'sha256').hexdigest()} {PYTHON}"
        stamp = home / "made-from"
        if not stamp.exists() or stamp.read_text() != made_from:
            print(f"Making an environment from the bundle in {home}", file=sys.stderr, flush=True)
            shutil.rmtree(home, ignore_errors=True)
            _unpack(bundle, home / "bundle")
            _install(home)
            stamp.write_text(made_from)
    except OSError as error:
        sys.exit(f"FileAccess: {error}. Check --bundle, and that --folder is on a disk with room.")
    return Path(sys.prefix).resolve() != home.resolve()


def restart(folder: Path, further_arguments: Sequence[str]) -> NoReturn:
    """The same command in the bundle's environment, with billet from this clone."""
    python = folder / "environment" / "bin" / "python"
    (source,) = (folder / "environment" / "bundle").glob("*.tar.xz")
    variables = {"BILLET_ENGINE_SOURCE": str(source), "PYTHONPATH": f"{CLONE / 'src'}:{CLONE}"}
    command = [python, "-m", __package__, *sys.argv[1:], *further_arguments]
    os.execve(python, command, os.environ | variables)


def _unpack(bundle: Path, folder: Path) -> None:
    """A bundle is flat, so no name in it decides where a file goes."""
    folder.mkdir(parents=True)
    try:
        with tarfile.open(bundle, "r|xz") as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                with (folder / Path(member.name).name).open("wb") as file:
                    shutil.copyfileobj(tar.extractfile(member), file)
        manifest = json.loads((folder / MANIFEST).read_text())
        made_for = manifest["version"], manifest["python"], manifest["arch"]
    except (tarfile.TarError, lzma.LZMAError, EOFError, FileNotFoundError, ValueError, LookupError):
        _refuse(f"{bundle} is damaged, or is not a bundle.")
    if made_for != (VERSION, PYTHON, platform.machine()):
        _refuse("This is a bundle of version {} for Python {} on {}.".format(*made_for))


def _install(home: Path) -> None:
    """pip runs from its own wheel, since Debian's Python has no ensurepip."""
    venv.create(home, symlinks=True)
    wheels = sorted((home / "bundle").glob("*.whl"))
    pip = next(wheel for wheel in wheels if wheel.name.startswith("pip-")) / "pip"
    install = [home / "bin" / "python", "-I", pip, "--isolated", "install", "--quiet"]
    flags = "--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"
    environment = os.environ | {"PIP_CONFIG_FILE": os.devnull}
    if subprocess.run([*install, *flags, *wheels], env=environment).returncode:
        _refuse("pip could not install the bundle's wheels, which need Linux with glibc 2.28.")


def _refuse(message: str) -> NoReturn:
    sys.exit(f"BadBundle: {message} Write one for this machine with `{_WRITE}`.")
