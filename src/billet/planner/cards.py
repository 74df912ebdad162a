"""What each card holds: a run of layers, then as many of those layers' experts as fit."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate

from billet.machine.spec import Card
from billet.planner.blocks import split_blocks
from billet.planner.card_shortfall import card_over, card_under_floor
from billet.planner.setting import Setting
from billet.refusals import BadOption
from billet.units import GIB, MIB

DRIVER_BYTES = 512 * MIB  # a GPU runtime's context
MARGIN = GIB  # never planned into


@dataclass(frozen=True)
class CardPlan:
    card: Card
    blocks: range  # the engine counts the head as one more block, after the last
    routed: range  # its layers, as positions in Weights.routed
    terms: dict[str, int]  # all but the routed experts
    ids: tuple[int, ...]  # for each of its routed layers
    expert_bytes: int
    budget_bytes: int
    max_bytes: int  # the largest budget that works
    mtp_bytes: int = 0  # the MTP layer's experts, when all the others fit too
    lowered: bool = False

    @property
    def floor_bytes(self) -> int:
        return sum(self.terms.values())

    @property
    def need_bytes(self) -> int:
        return self.floor_bytes + self.expert_bytes + self.mtp_bytes


def capacity(card: Card) -> int:
    return card.memory_bytes if card.free_bytes is None else min(card.memory_bytes, card.free_bytes)


def plan_cards(setting: Setting) -> tuple[CardPlan, ...]:
    """Fill every card to its budget. A card too small for one layer is left out."""
    cards = setting.cards
    if not cards:
        return ()
    budgets = _budgets(setting)
    caps = [min(capacity(card), budget) for card, budget in zip(cards, budgets, strict=True)]
    fixed = sum(_fixed_terms(setting).values())
    runs = split_blocks(setting, [max(0, cap - fixed) for cap in caps])
    return tuple(
        _fill(setting, card, blocks, cap, budget)
        for card, blocks, cap, budget in zip(cards, runs, caps, budgets, strict=True)
        if blocks
    )


def with_experts(setting: Setting, plan: CardPlan, limit_bytes: int) -> CardPlan:
    """Deal ids to the card's layers in turn, and stop at the first that passes `limit_bytes`."""
    sizes = [setting.weights.routed[i].expert_bytes for i in plan.routed]
    if not setting.by_id:
        return _with_whole_layers(setting, plan, sizes, limit_bytes)
    sums = [0, *accumulate(sizes)]
    rounds = min(setting.local_ids, limit_bytes // sums[-1]) if sizes else setting.local_ids
    left = limit_bytes - rounds * sums[-1]
    extra = bisect_right(sums, left) - 1 if rounds < setting.local_ids else 0
    takes_mtp = rounds == setting.local_ids and setting.model.layers in plan.blocks
    return replace(
        plan,
        ids=(rounds + 1,) * extra + (rounds,) * (len(sizes) - extra),
        expert_bytes=rounds * sums[-1] + sums[extra],
        mtp_bytes=setting.mtp_expert_bytes if takes_mtp and setting.mtp_expert_bytes <= left else 0,
    )


def _with_whole_layers(
    setting: Setting, plan: CardPlan, sizes: list[int], limit_bytes: int
) -> CardPlan:
    """The last layers that fit, as -ncmoe would leave them."""
    ids = setting.most_card_ids
    sums = [0, *accumulate(ids * size for size in reversed(sizes))]
    layers = bisect_right(sums, limit_bytes) - 1
    counts = (0,) * (len(sizes) - layers) + (ids,) * layers
    return replace(plan, ids=counts, expert_bytes=sums[layers], mtp_bytes=0)


def next_bytes(setting: Setting, plan: CardPlan) -> int | None:
    """The size of what `with_experts` would add next, if anything is left to add."""
    fewest = min(plan.ids, default=setting.local_ids)
    if fewest >= setting.most_card_ids:
        return None
    if setting.by_id:
        return setting.weights.routed[plan.routed[plan.ids.index(fewest)]].expert_bytes
    return setting.weights.routed[plan.routed[plan.ids.count(0) - 1]].nbytes


def _budgets(setting: Setting) -> list[int]:
    given, cards = setting.request.card_budget, setting.cards
    if given is None:
        return [capacity(card) for card in cards]
    if len(given) not in (1, len(cards)):
        raise BadOption(
            f"--card-budget has {len(given)} sizes, and the number of cards is {len(cards)}.",
            "Give one size for all cards, or one for each.",
        )
    return list(given * (len(cards) // len(given)))


def _fixed_terms(setting: Setting) -> dict[str, int]:
    routed = setting.weights.routed
    staging = setting.staging_bytes
    if not setting.by_id:  # for a prompt, the engine copies a host layer's stacks over, in turn
        ids = setting.pinned_ids if setting.pinned else (0,) * len(routed)
        off_card = [layer for layer, count in zip(routed, ids, strict=True) if not count]
        stacks = [stack.nbytes for layer in off_card for stack in layer.stacks]
        staging = max(staging, *stacks) if stacks else 0
    return {
        "scratch": setting.scratch.card_bytes,
        "staging": staging and staging + setting.store_scratch_bytes,
        "driver": DRIVER_BYTES,
        "margin": MARGIN,
    }


def _fill(setting: Setting, card: Card, blocks: range, cap: int, budget: int) -> CardPlan:
    run = slice(blocks.start, blocks.stop)
    has_head = blocks.stop > setting.model.blocks
    terms = {
        "weights": sum(setting.block_bytes[run]) + setting.head_bytes * has_head,
        "cache": sum(setting.cache.layer_bytes[run]),
        "projector": setting.projector_bytes * has_head,
        "draft": setting.draft_bytes * has_head,
        **_fixed_terms(setting),
    }
    indices = [layer.index for layer in setting.weights.routed]
    routed = range(bisect_left(indices, blocks.start), bisect_left(indices, blocks.stop))
    plan = CardPlan(card, blocks, routed, terms, (), 0, budget_bytes=cap, max_bytes=capacity(card))
    if plan.floor_bytes > cap:
        raise card_under_floor(setting, card, terms, budget, capacity(card))
    if not setting.pinned:
        return with_experts(setting, plan, cap - plan.floor_bytes)

    ids = setting.pinned_ids[routed.start : routed.stop]
    layers = setting.weights.routed[routed.start : routed.stop]
    nbytes = sum(count * layer.expert_bytes for count, layer in zip(ids, layers, strict=True))
    plan = replace(plan, ids=ids, expert_bytes=nbytes)
    if plan.need_bytes > cap:
        raise card_over(setting, card, plan.need_bytes, cap)
    return plan
