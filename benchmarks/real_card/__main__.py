"""Check and time billet on a real card, against stock llama-server at equal card memory.

python -m benchmarks.real_card                                       # where billet is installed
python -m benchmarks.real_card --write-bundle FILE --python 3.12     # for a machine with no network
python -m benchmarks.real_card --bundle FILE                         # on that machine, in a clone

The same command goes on where it stopped. Its status is 0 if all steps ran and the answers are
right, 75 if there is more to do, and otherwise 1 or a refusal's.
"""

import argparse
import platform
import re
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks.real_card import offline

STEPS = ("build", "models", "correctness", "fits", "pages")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.real_card",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, steps = parser.add_argument, {"choices": STEPS, "nargs": "+", "metavar": "STEP"}
    add("--bundle", type=Path, metavar="FILE", help="take the source and the packages from it")
    add("--gpu-api", choices=("cuda", "hip", "vulkan", "metal"), help="as for billet serve")
    add("--machine", metavar="FILE", help="as for billet serve")
    add("--size", choices=("full", "small"), default="full", help="small suits a software device")
    add("--minutes", type=_minutes, help="stop after so long")
    add("--only", **steps, default=STEPS, help=f"of {', '.join(STEPS)}")
    add("--again", **steps, default=(), help="forget what these found")
    folder = offline.CLONE / "build" / "card-check"
    add("--folder", type=Path, default=folder, help="for the models [default: build/card-check]")
    add("--report", type=Path, metavar="FILE", help="[default: report.md in the folder]")
    add = parser.add_argument_group("writing a bundle").add_argument
    add("--write-bundle", type=Path, metavar="FILE")
    add("--python", type=_release, default=offline.PYTHON, help="of the offline machine")
    add("--arch", choices=("x86_64", "aarch64"), default=platform.machine(), help="likewise")
    return parser.parse_args()


def _minutes(text: str) -> float:
    if not re.fullmatch(r"\d{1,5}(\.\d+)?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _release(text: str) -> str:
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a release from 3.11 on, such as 3.12")
    return text


def main() -> int:
    began, options = time.monotonic(), parse()
    if options.bundle and offline.enter(options.bundle, options.folder.absolute()):
        # A later option wins, so the new process gets only the time that is left.
        left = options.minutes and max(0.01, options.minutes - (time.monotonic() - began) / 60)
        offline.restart(options.folder.absolute(), ["--minutes", f"{left:.2f}"] if left else [])
    if not find_spec("billet"):
        sys.exit("billet is not installed here. Run `pip install -e .`, or give --bundle.")

    from billet.cli.common import reporting

    with reporting(as_json=False):
        if options.write_bundle:
            from benchmarks.real_card.bundle import write_bundle

            write_bundle(options.write_bundle, options.python, options.arch)
            return 0
        from benchmarks.real_card.steps import run

        return run(options)


if __name__ == "__main__":
    sys.exit(main())
