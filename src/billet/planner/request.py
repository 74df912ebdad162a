"""What the user asked for. None means that the planner chooses."""

from dataclasses import dataclass, replace
from fractions import Fraction

from billet.model.architectures import DRAFTERS
from billet.model.context import MTP as MTP
from billet.model.context import PLAIN_DRAFT, Context
from billet.model.model import Model


@dataclass(frozen=True)
class Request:
    ctx_size: int | None = None  # over all slots; 0 is the trained context
    parallel: int | None = None
    ubatch_size: int | None = None
    threads: int | None = None
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    cache_ram: int | None = None  # bytes
    ctx_checkpoints: int = 4  # for each slot of a model that needs them
    spec_type: str | None = None
    ngram_tokens: int = 0  # the longest draft from n-grams that was asked for
    image_tokens: int = 0  # the most of one image that were asked for
    mmproj: Model | None = None
    model_draft: Model | None = None
    draft_tokens: int = Context.draft_tokens  # --spec-draft-n-max
    adapters: tuple[Model, ...] = ()  # --lora and --lora-scaled
    no_repack: bool = False
    n_cpu_moe: int | None = None  # pins the experts of this many first layers off the cards
    no_cards: bool = False
    gpu_api: str | None = None
    devices: tuple[str, ...] = ()  # -dev's names; `with_chosen_cards` applies them
    card_budget: tuple[int, ...] | None = None  # one for all cards, or one for each; 0 is none
    host_room: int | None = None
    arena: int | None = None
    no_paging: bool = False
    residency: bool = True
    depth: int = 0
    nodes: int | None = None
    fabric: str | None = None
    link_latency: int | None = None  # nanoseconds for a round trip
    local_share: Fraction | None = None

    @property
    def drafting(self) -> str | None:
        """--spec-type, or the kind that -md is. The engine would load a plain drafter in vain."""
        if self.spec_type or not (drafter := self.model_draft):
            return self.spec_type
        return MTP if drafter.has_mtp else DRAFTERS.get(drafter.architecture, PLAIN_DRAFT)

    @property
    def spec_types(self) -> tuple[str, ...]:
        return tuple(kind for kind in (self.drafting or "none").split(",") if kind != "none")

    @property
    def leaves_all_cards_out(self) -> bool:
        return bool(self.card_budget and not any(self.card_budget))

    def pinned_to(self, context: Context) -> "Request":
        """This request with the context, slots and micro-batch no longer open."""
        total = context.slots * context.ctx_per_slot
        return replace(self, ctx_size=total, parallel=context.slots, ubatch_size=context.ubatch)

    def ways_to_shrink(self) -> list[str]:
        """For a remedy: the flags that were given and that enlarge the cache or the scratch."""
        given = {
            "lower -c": self.ctx_size is not None,
            "lower --depth": self.ctx_size is None and self.depth,
            "lower -np": (self.parallel or 1) > 1,
            "lower -ub": (self.ubatch_size or 0) > Context.ubatch,
            "lower --spec-draft-n-max": self.draft_tokens > Context.draft_tokens,
        }
        return [way for way, applies in given.items() if applies]


@dataclass(frozen=True)
class Correction:
    """The engine's own sizes over the planner's estimates, once a dry run has given them."""

    cache: Fraction = Fraction(1)
    card_scratch: Fraction = Fraction(1)
    host_scratch: Fraction = Fraction(1)
    checked: bool = False
    unrotated: bool = False  # the engine's graph has no room to rotate a quantized cache
