"""The engine's own sizes for a command line, from headers alone."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from billet.engine.build import Engine
from billet.engine.causes import engine_failed
from billet.engine.child import child
from billet.units import MIB

HOST = "Host"
_ROW = re.compile(r"^(\S+) (\d+) (\d+) (\d+) *$", re.MULTILINE)
_UNCAUGHT = "terminat"  # "terminate called after throwing", or "terminating due to" on macOS


@dataclass(frozen=True)
class DeviceSizes:
    """The engine cuts each figure down to a whole MiB."""

    model_bytes: int
    cache_bytes: int
    scratch_bytes: int


def dry_run(
    engine: Engine, arguments: Sequence[str], environment: Mapping[str, str] | None = None
) -> dict[str, DeviceSizes]:
    """Sizes by the engine's device name: the cards in order, then `HOST`."""
    # An abort would otherwise start a debugger, which takes seconds.
    environment = {**(environment or os.environ), "GGML_NO_BACKTRACE": "1"}
    status, table, log = _run([str(engine.fit_params), *arguments, "-fitp", "on"], environment)
    sizes = {
        device: DeviceSizes(*(int(mib) * MIB for mib in figures))
        for device, *figures in _ROW.findall(table)
    }
    if not status and HOST in sizes:
        return sizes
    if _UNCAUGHT in log:  # the abort may have cut the log short; asked to fit, it ends in order
        again = _run([str(engine.fit_params), *arguments], environment)
        status, table, log = again if again[0] else (status, table, log)
    raise engine_failed("The engine's dry run", status, log + table)


def _run(command: list[str], environment: Mapping[str, str]) -> tuple[int, str, str]:
    with child(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        output, log = process.communicate()
    return process.returncode, output, log
