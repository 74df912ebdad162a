"""What the host holds beside given card plans, and what is left to the drive."""

from dataclasses import dataclass
from functools import cached_property

from billet.model.cache import rollback_copies
from billet.planner.arena import Demand, Pool, demand_of, pools_bytes
from billet.planner.cards import CardPlan
from billet.planner.setting import Setting
from billet.planner.weights import PAGE, weights_of
from billet.units import GIB, MIB, ceil_div, round_up

_MOST_PROMPT_CACHE = 8 * GIB  # llama-server's own default
BATCH = 2048  # llama-server's logical batch


@dataclass(frozen=True)
class HostPlan:
    terms: dict[str, int]
    pools: tuple[Pool, ...] | None  # None when the engine runs without the backend
    expert_bytes: int
    paged_bytes: int
    tables_on_drive: bool

    @property
    def need_bytes(self) -> int:
        return sum(self.terms.values())


@dataclass(frozen=True, eq=False)
class HostSide:
    """The host's sums for one filling of the cards. Nothing here refuses."""

    setting: Setting
    cards: tuple[CardPlan, ...]
    most_arena_bytes: int | None = None  # that a card can map, if the plan keeps to that

    @cached_property
    def card_ids(self) -> tuple[int, ...]:
        on_cards = tuple(count for card in self.cards for count in card.ids)
        return on_cards or (0,) * len(self.setting.weights.routed)

    @cached_property
    def demand(self) -> Demand:
        return demand_of(self.setting, self.card_ids)

    @cached_property
    def terms(self) -> dict[str, int]:
        """All that does not depend on the room."""
        setting = self.setting
        on_host = not self.cards
        context, adapters, draft = setting.context, setting.adapters, setting.request.model_draft
        # A draft that is too long to roll back is undone from one more checkpoint.
        undone = context.longest_draft > rollback_copies(setting.model, context)
        checkpoints = context.slots * (setting.request.ctx_checkpoints + undone)
        all_on_cards = all(count == setting.model.experts for count in self.card_ids)
        scratch = setting.scratch if all_on_cards else setting.scratch_with_host_experts
        if on_host:
            weights, draft_bytes = (
                sum(setting.block_bytes) + setting.head_bytes,
                setting.draft_bytes,
            )
        else:
            weights = 0 if all_on_cards else adapters.expert_bytes
            draft_bytes = weights_of(draft).embedding_bytes if draft else 0
        return {
            "weights": weights + setting.weights.embedding_bytes + adapters.embedding_bytes,
            "mtp_experts": setting.mtp_expert_bytes - sum(card.mtp_bytes for card in self.cards),
            "row_tables": min(self._table_bytes, self._row_reserve_bytes),
            "cache": on_host * setting.cache.nbytes,
            "scratch": scratch.host_bytes,
            "checkpoints": checkpoints * setting.cache.checkpoint_bytes,
            "prompt_cache": setting.request.cache_ram or 0,
            "projector": on_host * setting.projector_bytes,
            "draft": draft_bytes,
            "runtime": setting.runtime_bytes,
            "card_share": sum(card.need_bytes for card in self.cards if card.card.unified),
        }

    @cached_property
    def base_bytes(self) -> int:
        """All that a plan with the backend needs beside its arena."""
        return sum(self.terms.values()) + self.setting.backend_bytes

    @cached_property
    def plain_bytes(self) -> int | None:
        """The need without the backend, if the engine can run this placement by itself."""
        setting = self.setting
        by_id = setting.by_id and self.demand.total_bytes
        wants_arena = setting.request.arena and self.demand.total_bytes
        wants_arena = wants_arena and not setting.model.is_uneven
        if by_id or wants_arena or setting.local_ids < setting.model.experts:
            return None
        return sum(self.terms.values()) + self._load_bytes + self.demand.total_bytes

    @cached_property
    def floor_bytes(self) -> int:
        """base + 3W, or the whole need if that is less."""
        return self._or_plain(self.base_bytes + self.demand.floor_bytes)

    @cached_property
    def least_room_bytes(self) -> int:
        """The floor, raised by what the user asked of the arena."""
        request, whole = self.setting.request, self.demand.whole_bytes
        if request.no_paging or request.arena == 0:
            return self._or_plain(self.base_bytes + whole)
        return max(
            self.floor_bytes, self._or_plain(self.base_bytes + min(request.arena or 0, whole))
        )

    @cached_property
    def saved_state_bytes(self) -> int:
        """One conversation in the prompt cache, or 0 if the user has sized that."""
        setting = self.setting
        if setting.request.cache_ram is not None:
            return 0
        checkpoints = setting.request.ctx_checkpoints * setting.cache.checkpoint_bytes
        return min(round_up(setting.cache.saved_state_bytes + checkpoints, MIB), _MOST_PROMPT_CACHE)

    @property
    def set_aside_bytes(self) -> int:
        return min(2 * self.saved_state_bytes, _MOST_PROMPT_CACHE)

    def plan(self) -> HostPlan:
        """Share out a room of at least `least_room_bytes`."""
        room, demand, terms = self.setting.room_bytes, self.demand, dict(self.terms)
        arena = self.setting.request.arena
        pools = None
        if self.plain_bytes is not None and self.plain_bytes <= room:
            terms |= {"load": self._load_bytes, "experts": demand.total_bytes}
        else:
            if not arena:
                arena = room - self.base_bytes
                if arena < demand.whole_bytes:
                    arena -= self._prompt_cache_bytes(arena - demand.floor_bytes, generous=False)
                arena = min(arena, self.most_arena_bytes or arena)
            pools = demand.pools(arena)
            terms |= {"backend": self.setting.backend_bytes, "arena": pools_bytes(pools)}
        held = demand.total_bytes if pools is None else sum(pool.held_bytes for pool in pools)
        paged = demand.total_bytes - held

        spare = room - sum(terms.values())
        table_cost = self._table_bytes - terms["row_tables"]
        tables_on_drive = table_cost > 0 and (
            paged > 0 or table_cost + self.set_aside_bytes > spare
        )
        if not tables_on_drive:
            terms["row_tables"] += table_cost
            spare -= table_cost
        terms["prompt_cache"] += self._prompt_cache_bytes(spare, generous=not paged)
        return HostPlan(terms, pools, held, paged, tables_on_drive)

    def _prompt_cache_bytes(self, spare: int, *, generous: bool) -> int:
        """Two saved states, else one, else none. If nothing pages, up to half of `spare`."""
        if not 0 < self.saved_state_bytes <= spare:
            return 0
        nbytes = self.set_aside_bytes if self.set_aside_bytes <= spare else self.saved_state_bytes
        return max(nbytes, generous * min(spare // 2 // MIB * MIB, _MOST_PROMPT_CACHE))

    def _or_plain(self, nbytes: int) -> int:
        if self.plain_bytes is None:
            return nbytes
        has_choice = self.demand.total_bytes and not self.setting.model.is_uneven
        return min(nbytes, self.plain_bytes) if has_choice else self.plain_bytes

    @property
    def _table_bytes(self) -> int:
        return sum(table.nbytes for table in self.setting.weights.tables)

    @property
    def _row_reserve_bytes(self) -> int:
        """The pages that one batch's gathered rows can touch."""
        rows = max(BATCH, self.setting.context.ubatch) * self.setting.model.table_rows_per_token
        tables = self.setting.weights.tables
        return rows * PAGE * sum(1 + ceil_div(table.row_bytes - 1, PAGE) for table in tables)

    @property
    def _load_bytes(self) -> int:
        """A tensor passes through a buffer on its way to a card or into a repacked form.

        With the backend, the arena is still empty then and lends its room.
        """
        copies = self.cards or not self.setting.request.no_repack
        return self.setting.weights.largest_bytes if copies else 0
