"""The arena's slots. Layers whose experts have one size share a pool of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from billet.planner.setting import Setting


@dataclass(frozen=True)
class Pool:
    slot_bytes: int
    expert_bytes: int
    ids: int  # the experts that may need a slot
    slots: int

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def held_bytes(self) -> int:
        return min(self.slots, self.ids) * self.expert_bytes


@dataclass(frozen=True)
class Demand:
    """The experts that are on no card and no other node, and the arenas that could serve them."""

    total_bytes: int  # H
    layer_bytes: int  # W, the heaviest layer's
    least: tuple[Pool, ...]  # what the backend needs: one token's experts in each pool
    whole: tuple[Pool, ...]  # a slot for every one

    @property
    def least_bytes(self) -> int:
        return pools_bytes(self.least)

    @property
    def whole_bytes(self) -> int:
        return pools_bytes(self.whole)

    @property
    def floor_bytes(self) -> int:
        """One layer resident and two as a read-ahead window: the 3W of the floor."""
        return min(max(3 * self.layer_bytes, self.least_bytes), self.whole_bytes)

    def pools(self, nbytes: int) -> tuple[Pool, ...]:
        """The most slots in `nbytes`, which is at least `least_bytes`, with like shares held."""
        spare, wanted = nbytes - self.least_bytes, self.whole_bytes - self.least_bytes
        if spare >= wanted:
            return self.whole
        pairs = list(zip(self.least, self.whole, strict=True))
        slots = [low.slots + (high.slots - low.slots) * spare // wanted for low, high in pairs]
        left = nbytes - sum(n * pool.slot_bytes for n, pool in zip(slots, self.least, strict=True))
        for i, pool in enumerate(self.whole):
            if slots[i] < pool.slots and pool.slot_bytes <= left:
                slots[i] += 1
                left -= pool.slot_bytes
        return tuple(replace(pool, slots=n) for n, pool in zip(slots, self.least, strict=True))


def pools_bytes(pools: Sequence[Pool]) -> int:
    return sum(pool.nbytes for pool in pools)


def demand_of(setting: Setting, card_ids: Sequence[int]) -> Demand:
    weights, local_ids = setting.weights, setting.local_ids
    alike = Counter(zip(weights.slot_bytes, weights.expert_bytes, card_ids, strict=True))
    counts: dict[tuple[int, int], int] = {}
    total = heaviest = 0
    for (slot_bytes, expert_bytes, on_card), layers in alike.items():
        if ids := local_ids - on_card:
            size = slot_bytes, expert_bytes
            counts[size] = counts.get(size, 0) + layers * ids
            total += layers * ids * expert_bytes
            heaviest = max(heaviest, ids * expert_bytes)
    # An expert that leaves a card needs a slot before the one that replaces it gives up its own.
    spare = int(setting.by_id)
    in_flight = max(2, setting.model.experts_used)
    return Demand(
        total,
        heaviest,
        least=tuple(Pool(*size, ids, min(ids, in_flight) + spare) for size, ids in counts.items()),
        whole=tuple(Pool(*size, ids, ids + spare) for size, ids in counts.items()),
    )
