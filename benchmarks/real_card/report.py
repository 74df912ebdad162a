"""The check's results as Markdown. It is written again after every measurement."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchmarks.real_card import correctness, speed
from benchmarks.real_card.correctness import CARD, CASES, CPU, PHASES, distance
from billet.terminal import printable
from billet.units import format_size

Found = dict[str, Any]

_TITLES = {"fits": "Speed where the model fits card and RAM", "pages": "Speed where it pages"}


def markdown(settings: dict[str, str], names: Sequence[str], steps: dict[str, Any]) -> str:
    found = {name: steps.get(name, {}).get("found", {}) for name in names}
    facts = settings | found["build"] | found["models"]
    parts = [
        "# billet's card check",
        _table(("", ""), facts.items()),
        _table(("Step", "Status", "Seconds"), (_step_row(n, steps.get(n)) for n in names)),
        *_answers(found["correctness"]),
        *(part for name in _TITLES for part in _speeds(name, found[name], settings["Size"])),
    ]
    for name, step in steps.items():
        for what, error in step["errors"].items():
            lines = (f"    {printable(line)}" for line in error.splitlines())
            parts += [f"## Failed in {name}: {what}", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def _step_row(name: str, step: dict[str, Any] | None) -> tuple[object, ...]:
    if not step:
        return name, "not run", ""
    failures = len(step["errors"].keys() - {name})
    return name, step["status"] + f", {failures} failed" * bool(failures), round(step["seconds"])


def _answers(found: Found) -> Iterator[str]:
    if not found:
        return
    yield "## Correctness"
    yield (
        "The mean distance of log-probabilities from stock's on the card. billet is right within "
        f"{correctness.TOLERANCE} times the CPU's."
    )
    rows = [
        (
            name,
            *(f"{distance(found[CARD][phase], found[name][phase]):.5f}" for phase in PHASES),
            "" if name == CPU else correctness.verdict(found, name),
        )
        for name in (CPU, *CASES)
        if name in found and CARD in found
    ]
    yield _table(("", "Prompt", "Decode", "Verdict"), rows)
    yield from _details({name: found[name] for name in CASES if name in found}, "In all")


def _speeds(name: str, found: Found, size: str) -> Iterator[str]:
    if "memory" not in found:
        return
    memory, left = found["memory"], found.get("left_bytes")
    yield f"## {_TITLES[name]}"
    yield (
        f"The card holds {format_size(memory['expert_bytes'])} of experts. `--fit` may fill all "
        "that billet plans there, and the last column has what the driver saw taken."
        + (f" {format_size(left)} of memory is left." if left else "")
    )
    rows = []
    for figure in speed.FIGURES:
        if compared := speed.ratios(found, figure):
            rival, pairs = compared
            ratio, target = statistics.median(pairs), speed.TARGETS[name]
            verdict = f"{target}: {'met' if ratio >= target else 'missed'}"
            judged = size == "full" and (figure == "decode" or name == "fits")
            each = ", ".join(f"{pair:.2f}" for pair in pairs)
            rows.append((figure, rival, f"**{ratio:.2f}**", each, verdict if judged else "none"))
    yield _table(("", "Stock's best", "billet over it", "By pair", "Target"), rows)

    runs = {key: run for key, run in found.items() if isinstance(run, dict) and "decode" in run}
    heads = "Decode, tok/s", "Predicted", "Prompt, tok/s", "Predicted", "Tokens", "Ready, s", "Card"
    yield _table(("Run", *heads), (_run_row(key, run) for key, run in runs.items()))
    ours = {key: run for key, run in runs.items() if "counters" in run}
    yield from _details(ours, "A decoded token")


def _run_row(name: str, run: Found) -> tuple[object, ...]:
    predicted = run.get("prediction", {})
    rates = (
        run["decode"],
        predicted.get("decode_tps"),
        run.get("prompt"),
        predicted.get("prompt_tps"),
    )
    return (
        name,
        *("" if rate is None else f"{rate:.1f}" for rate in rates),
        run["tokens"],
        f"{run['ready_s']:.1f}",
        format_size(run["card_bytes"]) if run["card_bytes"] > 0 else "",
    )


def _details(runs: dict[str, Found], counted: str) -> Iterator[str]:
    """billet's warnings, where its plans put the experts, and every counter that is not 0."""
    if not runs:
        return
    warnings = [(name, text) for name, run in runs.items() for text in run["warnings"]]
    yield _table(("Run", "Warning"), warnings) if warnings else "billet gave no warning."
    for part, head, show in (("experts", "Experts", format_size), ("counters", counted, str)):
        keys = dict.fromkeys(k for run in runs.values() for k, v in run[part].items() if _any(v))
        rows = ((key, *(show(run[part].get(key, 0)) for run in runs.values())) for key in keys)
        yield _table((head, *runs), rows)


def _any(value: object) -> bool:
    return any(value) if isinstance(value, list | tuple) else bool(value)


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (printable(str(cell)).replace("|", "\\|").replace("<", "&lt;") for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(heads), "|" + "---|" * len(heads), *map(line, rows)])
