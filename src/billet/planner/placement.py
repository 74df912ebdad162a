"""Where everything goes for one setting."""

from dataclasses import dataclass, field

from billet.machine.spec import Link, Node
from billet.planner.cards import CardPlan, capacity
from billet.planner.host import HostPlan
from billet.planner.setting import Setting
from billet.planner.ways import can_compute_in_place


@dataclass(frozen=True)
class Remotes:
    """The other nodes, and how many ids of every routed layer each owns; an idle one owns none."""

    nodes: tuple[Node, ...] = ()
    ids: tuple[int, ...] = ()
    link: Link = field(default_factory=Link)  # what the machine leaves open has been assumed


@dataclass(frozen=True)
class Placement:
    """In each routed layer the first ids are the card's, the next the host's, the last remote."""

    setting: Setting
    cards: tuple[CardPlan, ...]
    card_ids: tuple[int, ...]  # for each routed layer
    host: HostPlan
    remotes: Remotes

    @property
    def card_bytes(self) -> int:
        return sum(card.expert_bytes for card in self.cards)

    @property
    def remote_bytes(self) -> int:
        return sum(self.remotes.ids) * self.setting.weights.id_bytes

    @property
    def uses_backend(self) -> bool:
        return self.host.pools is not None

    @property
    def in_place(self) -> bool:
        """Whether the card computes the arena's experts, where they lie."""
        arena_bytes = self.host.terms.get("arena", 0)
        if not (arena_bytes and can_compute_in_place(self.setting.cards)):
            return False
        return self.cards[0].need_bytes + arena_bytes <= capacity(self.cards[0].card)

    @property
    def residency(self) -> bool:
        """Whether hot experts move onto a card. That takes no bytes, so it always fits."""
        partly = any(0 < count < self.setting.local_ids for count in self.card_ids)
        return self.setting.request.residency and partly and not self.in_place
