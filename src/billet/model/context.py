"""The settings that decide how large the cache and the scratch are."""

from dataclasses import dataclass

CTX_STEP = 256  # the engine pads a slot's context to a multiple of this
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
MTP, PLAIN_DRAFT = "draft-mtp", "draft-simple"

# The engine's default lengths of a draft from n-grams.
_NGRAM_TOKENS = {
    "ngram-simple": 48,
    "ngram-map-k": 48,
    "ngram-map-k4v": 48,
    "ngram-mod": 64,
    "ngram-cache": 8,
}


@dataclass(frozen=True)
class Context:
    slots: int
    ctx_per_slot: int
    ubatch: int = 512
    type_k: str = "f16"
    type_v: str = "f16"
    mtp: bool = False  # the file's own MTP layer drafts
    spec_types: tuple[str, ...] = ()  # the kinds of drafting that the user asked for
    draft_tokens: int = 3  # in a model's draft
    ngram_tokens: int = 0  # in a draft from n-grams, if that is more than the engine's default

    @property
    def rollback_tokens(self) -> int:
        """The engine keeps a state for each only when the drafter works on the hidden states."""
        kinds = (kind for kind in self.spec_types if kind != PLAIN_DRAFT)
        return self.draft_tokens * (self.mtp or any(kind.startswith("draft-") for kind in kinds))

    @property
    def longest_draft(self) -> int:
        lengths = [_NGRAM_TOKENS.get(kind, self.draft_tokens) for kind in self.spec_types]
        from_ngrams = any(kind in _NGRAM_TOKENS for kind in self.spec_types)
        return max([self.draft_tokens * self.mtp, self.ngram_tokens * from_ngrams, *lengths])
