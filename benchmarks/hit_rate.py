"""Fit the hit curve, and the experts that a run of tokens needs, to Granite's routing.

python -m benchmarks.hit_rate
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from benchmarks import policies, runs
from benchmarks.traces import Step, shape
from billet.predict.routing import hit_rate, touched_share

SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8)
ANSWER_TOKENS = 128  # the first tokens on a new subject miss more than later ones
RUNS = (2, 4, 8)  # longer ones need nearly all of a few experts, and tell nothing about many
# Hit rates of plain LRU caches: model, top-k, experts, ids held, least and most, source.
PUBLISHED = (
    ("Qwen3.8-Flash-Next", 10, 512, 64, 0.67, 0.67, "ggml-org/llama.cpp#27861"),
    ("Qwen3.8-Flash-Next", 10, 512, 128, 0.81, 0.81, "ggml-org/llama.cpp#27861"),
    ("Qwen3.8-Flash-Next", 10, 512, 186, 0.62, 0.627, "kekzl/imp#2061, 300 tokens from cold"),
    ("Qwen3-30B-A3B", 8, 128, 51, 0.90, 0.953, "kekzl/imp#1359"),
)


def run_shares(steps: list[Step], experts: int) -> dict[int, float]:
    """The share of a layer's ids that so many decoded tokens in a row need."""
    shares, run = defaultdict(list), []
    for tokens, layers in steps:
        run = [*run, layers] if tokens == 1 else []
        for length in RUNS:
            if run and len(run) % length == 0:
                by_layer = zip(*run[-length:], strict=True)
                shares[length] += [len(set().union(*uses)) / experts for uses in by_layer]
    return {length: float(np.mean(shares[length])) for length in RUNS}


def fit(curve: Callable[..., float], shares: dict, constants: int) -> tuple[float, ...]:
    """The constants, to two places, with the least squared error in the log of what is left."""

    def error(values: tuple[float, ...]) -> float:
        return sum(math.log((1 - curve(x, *values)) / (1 - y)) ** 2 for x, y in shares.items())

    grid = [hundredths / 100 for hundredths in range(1, 121)]
    return min(itertools.product(grid, repeat=constants), key=error)


def answers(group: str) -> list[Step]:
    recorded = runs.granite_traces(group).values()
    return [step for steps in recorded for step in steps[: 1 + ANSWER_TOKENS]]


def replayed(steps: list[Step]) -> dict[float, float]:
    """The hit rate for each share held."""
    layers, experts, _ = shape(steps)
    return {
        share: policies.decode_hit_rate(
            steps, policies.replay(steps, round(share * layers * experts), policies.next_use)
        )
        for share in SHARES
    }


def report(steps: list[Step], left_out: list[Step]) -> None:
    layers, experts, top_k = shape(steps)
    used, decoded = top_k / experts, np.array([tokens == 1 for tokens, _ in steps])
    print(f"{decoded.sum()} decoded tokens, {layers} layers, top {top_k} of {experts}")

    hits, others = replayed(steps), replayed(left_out)
    fitted = fit(lambda share, *values: hit_rate(share, used, *values), hits, 2)
    print(f"\nLOCALITY, SKEW = {fitted}\nheld   replay  curve  other texts")
    for share, hit in hits.items():
        print(f"{share:.3f}  {hit:.3f}   {hit_rate(share, used, *fitted):.3f}  {others[share]:.3f}")

    print("\nPublished, for LRU")
    for name, k, ids, held, least, most, source in PUBLISHED:
        curve = hit_rate(held / ids, k / ids, *fitted)
        print(f"{name}, {held} of {ids}: {least:.2f} to {most:.2f}, curve {curve:.2f} ({source})")

    shares = run_shares(steps, experts)
    (exponent,) = fit(lambda tokens, value: touched_share(used, tokens, 1, value), shares, 1)
    print(f"\nRUN_EXPONENT = {exponent}\ntokens  trace  curve")
    for tokens, share in shares.items():
        print(f"{tokens:6}  {share:.3f}  {touched_share(used, tokens, 1, exponent):.3f}")


if __name__ == "__main__":
    report(answers("tune"), answers("report"))
