"""The refusals of a host that is too small, each with its figures and what to do."""

from billet.planner.host import HostSide
from billet.refusals import (
    CardBudgetFloor,
    HostOver,
    HostRoomFloor,
    NvTierArena,
    NvTierArenaUnder,
    PoolBudget,
    Refusal,
)
from billet.units import MB, format_size, size_argument


def host_refusal(side: HostSide) -> Refusal | None:
    """Why the host cannot take what the cards leave, if it cannot."""
    request, room, demand = side.setting.request, side.setting.room_bytes, side.demand
    may_page = demand.total_bytes > 0 and side.setting.may_page
    if side.setting.model.is_uneven:
        return _over(side) if room < side.least_room_bytes else None
    if room < side.floor_bytes and (may_page or side.terms["card_share"]):
        return _under_floor(side)
    if may_page and request.arena is not None:
        is_needed = request.arena > 0 or room < side.least_room_bytes
        if is_needed and request.arena < demand.least_bytes:
            return _arena_under(side, demand.least_bytes, "the backend needs")
    elif request.arena and request.arena < demand.whole_bytes:
        return _arena_under(side, demand.whole_bytes, "the experts need under --no-paging")
    if room >= side.least_room_bytes:
        return None
    return _arena_over(side) if may_page else _over(side)


def pool_refusal(emptied: HostSide, refusal: Refusal) -> Refusal:
    """The end of a search for a lower card budget: even with no expert on the card, `refusal`."""
    short = emptied.least_room_bytes - emptied.setting.room_bytes
    floor = emptied.terms["card_share"]
    if short > floor:
        return refusal
    last = CardBudgetFloor(
        f"The card would have to do with {format_size(floor - short)}, "
        f"and with no expert on it it needs {format_size(floor)}.",
        refusal.remedy,
        floor_bytes=floor,
        budget_bytes=floor - short,
    )
    return PoolBudget(
        f"No card budget leaves enough of the pool. {refusal.message} {last.message}",
        refusal.remedy,
        **refusal.figures,
        budget_bytes=floor - short,
        last=last,
    )


def with_largest_budget(refusal: Refusal, max_bytes: int) -> Refusal:
    """`refusal`, when its cause is a given card budget above `max_bytes`."""
    return type(refusal)(
        refusal.message,
        f"Give --card-budget {max_bytes // MB}MB or less, or leave it out and billet lowers it.",
        **refusal.figures,
        max_budget_bytes=max_bytes,
    )


def _under_floor(side: HostSide) -> HostRoomFloor:
    floor, base = side.floor_bytes, min(side.base_bytes, side.floor_bytes)
    largest = sorted(side.terms.items(), key=lambda term: -term[1])[:3]
    parts = ", ".join(f"{name.replace('_', ' ')} {format_size(nbytes)}" for name, nbytes in largest)
    return HostRoomFloor(
        f"{_the_room(side)}, under the floor of {format_size(floor)}: {format_size(base)} that "
        f"cannot be paged (chiefly {parts}) and {format_size(floor - base)} for experts.",
        _more_room(side, side.least_room_bytes),
        room_bytes=side.setting.room_bytes,
        floor_bytes=floor,
        base_bytes=base,
    )


def _over(side: HostSide) -> HostOver:
    need = side.least_room_bytes
    can_page = side.demand.total_bytes > 0
    why = "--no-paging keeps every expert in memory" if can_page else "no expert is left to page"
    if can_page and side.setting.model.is_uneven:
        can_page, why = False, "a model whose layers differ in their number of experts cannot page"
    return HostOver(
        f"{_the_room(side)}, and the plan needs {format_size(need)}: {why}.",
        _more_room(side, need, *["leave out --no-paging"] * can_page),
        room_bytes=side.setting.room_bytes,
        need_bytes=need,
    )


def _arena_under(side: HostSide, least: int, who_needs: str) -> NvTierArenaUnder:
    arena = side.setting.request.arena or 0
    return NvTierArenaUnder(
        f"The arena of {format_size(arena)} is under the {format_size(least)} that {who_needs}.",
        f"Give --arena {size_argument(least)} or more, or leave it out.",
        arena_bytes=arena,
        least_bytes=least,
    )


def _arena_over(side: HostSide) -> NvTierArena:
    arena, room = side.setting.request.arena or 0, side.setting.room_bytes
    most = room - side.base_bytes
    return NvTierArena(
        f"{_the_room(side)}, leaving {format_size(most)} for an arena of {format_size(arena)}.",
        f"Give --arena {most // MB}MB or less, or leave it out and billet takes what is left.",
        room_bytes=room,
        arena_bytes=arena,
        most_bytes=most,
    )


def _the_room(side: HostSide) -> str:
    setting = side.setting
    limit = setting.node.host.limit if setting.request.host_room is None else None
    return f"The host room is {format_size(setting.room_bytes)}" + (f" by {limit}" if limit else "")


def _more_room(side: HostSide, need: int, *others: str) -> str:
    """Names only flags that the user gave."""
    request = side.setting.request
    ways = [
        f"Give --host-room {size_argument(need)} or more"
        if request.host_room is not None
        else f"Free {format_size(need - side.setting.room_bytes)} of memory",
        *others,
    ]
    pooled = any(card.card.unified and card.expert_bytes for card in side.cards)
    ways += request.ways_to_shrink()
    given = {
        "lower --card-budget": request.card_budget and pooled,
        "raise -ncmoe": side.setting.pinned and pooled,
        "lower --cache-ram": request.cache_ram,
        "turn drafting off with --spec-type none": side.terms["mtp_experts"],
    }
    ways += [way for way, applies in given.items() if applies]
    return f"{', '.join(ways)}, or take a smaller quantization."
