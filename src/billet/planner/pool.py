"""A unified pool: the card's share is host memory, so a full card can leave the host too little."""

from dataclasses import replace

from billet.planner.cards import CardPlan, capacity, next_bytes, with_experts
from billet.planner.host import HostSide
from billet.planner.ways import can_compute_in_place


def can_lower(side: HostSide) -> bool:
    """A discrete card, a pinned placement and a card with no expert have nothing to give back."""
    return not side.setting.pinned and _pool_expert_bytes(side) > 0


def largest_that_fits(side: HostSide, extra_bytes: int = 0) -> HostSide:
    """The most experts on the card that leave the host its least room and `extra_bytes`.

    Taking experts off the card only raises what the host needs for them, so a filling that works
    is lighter by at least the present shortfall. Stepping by it thus skips none, although the
    fillings that work are not one interval. The result has an empty card if none does.

    The exception is a card that holds every expert. It runs without the backend, and its buffer
    at load can outweigh the backend's needs, so the next lighter filling is tried first.
    """
    while can_lower(side):
        short = side.least_room_bytes + extra_bytes - side.setting.room_bytes
        if short <= 0:
            break
        side = lowered(side, _pool_expert_bytes(side) - (short if side.demand.total_bytes else 1))
    return side


def least_room_bytes(side: HostSide) -> int:
    """The least room for any filling up to `side`'s. The empty card's is not always the least."""
    least = lowered(side, 0).least_room_bytes
    while True:
        side = largest_that_fits(side, side.setting.room_bytes - least + 1)
        if side.least_room_bytes >= least:
            return least
        least = side.least_room_bytes


def fillings_to_compare(largest: HostSide) -> list[HostSide]:
    """From the fullest card that leaves room for the prompt cache, down to an empty one."""
    fullest = largest_that_fits(largest, largest.set_aside_bytes)
    nbytes = _pool_expert_bytes(fullest)
    return [fullest, *(lowered(fullest, nbytes * third // 3) for third in (2, 1, 0) if nbytes)]


def one_arena(side: HostSide) -> HostSide | None:
    """`side` with no expert on its card, if that card could compute them all from the arena."""
    setting = side.setting
    if not setting.by_id or setting.request.card_budget or not can_compute_in_place(setting.cards):
        return None
    return lowered(side, 0) if _pool_expert_bytes(side) else side


def capped(side: HostSide) -> HostSide | None:
    """`side` with no more arena than its card can map, as under a Mac's wired limit."""
    request, (card,) = side.setting.request, side.cards
    most = capacity(card.card) - card.need_bytes
    if request.no_paging or request.arena is not None or most < side.demand.floor_bytes:
        return None
    return replace(side, most_arena_bytes=most)


def lowered(side: HostSide, limit_bytes: int) -> HostSide:
    """`side` with at most `limit_bytes` of experts on the cards of the pool."""
    held = _pool_expert_bytes(side)

    def lower(card: CardPlan) -> CardPlan:
        own = card.expert_bytes + card.mtp_bytes
        card = with_experts(side.setting, card, max(0, limit_bytes) * own // held)
        return replace(card, budget_bytes=card.need_bytes, lowered=True)

    return HostSide(side.setting, tuple(lower(c) if c.card.unified else c for c in side.cards))


def with_upper_bounds(cards: tuple[CardPlan, ...], largest: HostSide) -> tuple[CardPlan, ...]:
    """Record in `cards` the last budget before one more expert would join those of `largest`."""
    bounded = []
    for card, most in zip(cards, largest.cards, strict=True):
        if most.lowered:
            step = next_bytes(largest.setting, most) or largest.setting.mtp_expert_bytes
            card = replace(card, max_bytes=min(card.max_bytes, most.need_bytes + max(0, step - 1)))
        bounded.append(card)
    return tuple(bounded)


def _pool_expert_bytes(side: HostSide) -> int:
    return sum(card.expert_bytes + card.mtp_bytes for card in side.cards if card.card.unified)
