"""What a plan tells its reader beside the figures."""

from billet.model.layouts import unsupported_layout
from billet.nodes import NodePlan
from billet.planner.placement import Placement
from billet.planner.ways import MOST_CARDS_BY_ID
from billet.units import format_size


def notes_on(placement: Placement, split: NodePlan | None) -> list[str]:
    setting, notes = placement.setting, []
    if placement.in_place:
        notes.append("The card shares the host's pool, and computes from the arena in place.")
    if len(setting.cards) > MOST_CARDS_BY_ID:
        notes.append(
            f"With more than {MOST_CARDS_BY_ID} cards, each takes whole layers of experts."
        )
    for card in placement.cards:
        if card.lowered and not placement.in_place:
            notes.append(
                f"The card shares the host's pool, so its budget was lowered to "
                f"{format_size(card.budget_bytes)}; up to {format_size(card.max_bytes)} works."
            )
    if len(placement.cards) < len(setting.cards):
        notes.append("A card that is too small to hold a layer is left out.")
    if setting.request.cache_ram is None and not placement.host.terms["prompt_cache"]:
        notes.append(
            "The prompt cache was given up, so a conversation that loses its slot is reread."
        )
    if split and split.nic_bound:
        notes.append("Prompts or decode take over half of node 0's link; a faster one would help.")
    return notes


def warnings_on(placement: Placement) -> list[str]:
    setting, warnings = placement.setting, []
    if refusal := unsupported_layout(setting.model):
        warnings.append(f"`billet serve` will refuse this file. {refusal}")
    if placement.host.need_bytes > setting.node.host.available_bytes:
        warnings.append(
            f"The plan needs {format_size(placement.host.need_bytes)} of the room that was given, "
            f"and only {format_size(setting.node.host.available_bytes)} is available."
        )
    if setting.context.ctx_per_slot > setting.model.trained_ctx:
        warnings.append(
            f"The model was trained on {setting.model.trained_ctx:,} tokens of context."
        )
    return warnings + _unused_flags(placement)


def _unused_flags(placement: Placement) -> list[str]:
    request, has_card = placement.setting.request, bool(placement.cards)
    unused = {
        "--card-budget has no effect: the plan uses no card.": request.card_budget and not has_card,
        "--arena has no effect: no expert needs one.": request.arena and not placement.uses_backend,
        "--local-share has no effect on one node.": (
            request.local_share is not None and not placement.remotes.nodes
        ),
    }
    return [warning for warning, applies in unused.items() if applies]
