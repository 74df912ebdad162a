"""How large the check is."""

from dataclasses import dataclass, replace

from benchmarks.real_card.synthetic import QWEN3_30B, Shape
from billet.units import GB


@dataclass(frozen=True)
class Size:
    timed: Shape  # the model that is timed
    compared: Shape  # the one whose answers are compared
    ubatch: int
    prompts: int  # compared, each of one micro-batch
    steps: int  # decoded after each of those
    warm_tokens: int
    decode_tokens: int
    prompt_tokens: int
    cpu_shares: tuple[float, ...]  # for stock's cache
    pairs: int
    left_bytes: int | None  # of memory where the model pages, if the model is large enough for it
    extra: tuple[str, ...] = ()  # flags for llama-server


_TINY = Shape(layers=4, width=512, hidden=256, experts=16, used=2, heads=2, kv_heads=1, vocab=1024)

SIZES = {
    "full": Size(
        timed=QWEN3_30B,
        compared=replace(QWEN3_30B, layers=8),
        ubatch=512,
        prompts=8,
        steps=8,
        warm_tokens=512,
        decode_tokens=256,
        prompt_tokens=2048,
        cpu_shares=(0, 0.5, 0.95),  # those that the engine's scripts/moe-cache-tune.py tries
        pairs=3,
        left_bytes=8 * GB,
    ),
    "small": Size(
        timed=_TINY,
        compared=_TINY,
        ubatch=32,
        prompts=2,
        steps=3,
        warm_tokens=2,
        decode_tokens=4,
        prompt_tokens=32,
        cpu_shares=(0.5,),
        pairs=1,
        left_bytes=None,
        extra=("-fa", "off"),  # with it, stock's -ncmoe crashes Mesa 22.3's lavapipe on a prompt
    ),
}
