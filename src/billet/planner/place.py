"""Place the experts for one setting, and predict the result."""

from dataclasses import dataclass, replace
from functools import cached_property

from billet.planner import pool
from billet.planner.cards import plan_cards
from billet.planner.host import HostSide
from billet.planner.placement import Placement, Remotes
from billet.planner.rejections import check_context
from billet.planner.setting import Setting
from billet.planner.shortfall import host_refusal, pool_refusal, with_largest_budget
from billet.planner.terms import terms_of
from billet.predict.predictor import Prediction, predict, step_seconds
from billet.refusals import HostRoomFloor, NvTierArena, Refusal


@dataclass(frozen=True)
class Candidate:
    """Most are judged by their step alone, so the rest is predicted on demand."""

    placement: Placement
    rivals: tuple["Candidate", ...] = ()  # the card budgets that were compared, this one's too

    @cached_property
    def step_s(self) -> float:
        return step_seconds(terms_of(self.placement))

    @cached_property
    def prediction(self) -> Prediction:
        return predict(terms_of(self.placement))


def place(setting: Setting, remotes: Remotes) -> Candidate:
    """Fill the cards, then the host. On a pool, experts that do not all fit share one arena."""
    check_context(setting.model, setting.context)
    side = HostSide(setting, plan_cards(setting))
    spills = side.demand.total_bytes or host_refusal(side)
    emptied = pool.one_arena(side) if spills else None
    if not emptied or host_refusal(emptied):
        return _beside_card(side, remotes)
    largest = pool.largest_that_fits(side)
    in_one = _candidate(emptied, largest, remotes)
    if in_one.placement.in_place:
        return in_one
    # The card cannot map that much. It may still beat the CPU with a smaller arena.
    beside = _beside_card(side, remotes)
    if not (capped := pool.capped(emptied)):
        return beside
    return _fastest((*(beside.rivals or [beside]), _candidate(capped, largest, remotes)))


def _beside_card(side: HostSide, remotes: Remotes) -> Candidate:
    """The arena has what the cards leave. On a pool, the host may lower their budget."""
    setting, refusal = side.setting, host_refusal(side)
    if refusal is None:
        return _candidate(side, _upper_bound(side), remotes)
    if not (isinstance(refusal, HostRoomFloor | NvTierArena) and pool.can_lower(side)):
        raise refusal
    if setting.request.card_budget is not None:
        raise _over_budget(side, refusal)

    largest = pool.largest_that_fits(side)
    if refusal := host_refusal(largest):
        if largest.least_room_bytes <= setting.room_bytes or setting.request.no_paging:
            raise refusal
        raise pool_refusal(largest, refusal)
    fillings = [side for side in pool.fillings_to_compare(largest) if not host_refusal(side)]
    return _fastest(tuple(_candidate(side, largest, remotes) for side in fillings or [largest]))


def _fastest(rivals: tuple[Candidate, ...]) -> Candidate:
    return replace(min(rivals, key=lambda rival: round(rival.step_s, 9)), rivals=rivals)


def _may_lower(side: HostSide) -> bool:
    return side.setting.request.card_budget is None and pool.can_lower(side)


def least_room_bytes(setting: Setting) -> int:
    """The least room in which `setting` plans."""
    side = HostSide(setting, plan_cards(setting))
    return pool.least_room_bytes(side) if _may_lower(side) else side.least_room_bytes


def _over_budget(side: HostSide, refusal: Refusal) -> Refusal:
    """The refusal of a given budget on a pool, with the largest one that works, if one does."""
    if len(side.setting.cards) > 1:
        return refusal
    largest = pool.largest_that_fits(side)
    if host_refusal(largest):
        return refusal
    (card,) = pool.with_upper_bounds(side.cards, largest)
    return with_largest_budget(refusal, card.max_bytes)


def _upper_bound(side: HostSide) -> HostSide:
    """The fullest cards that would work, whatever budget the user gave."""
    setting = side.setting
    if setting.request.card_budget is None or len(setting.cards) > 1 or not setting.node.unified:
        return side
    unbudgeted = replace(setting, request=replace(setting.request, card_budget=None))
    return pool.largest_that_fits(HostSide(unbudgeted, plan_cards(unbudgeted)))


def _candidate(side: HostSide, largest: HostSide, remotes: Remotes) -> Candidate:
    cards = pool.with_upper_bounds(side.cards, largest)
    return Candidate(Placement(side.setting, cards, side.card_ids, side.plan(), remotes))
