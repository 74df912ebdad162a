#include "slot_memory.h"

#include <ggml-backend-impl.h>

#include <utility>

#include "model_file.h"

namespace billet {
namespace {

constexpr size_t kLargestPiece = size_t(256) << 20;
constexpr size_t kFewestPieces = 8;
constexpr size_t kLargestPage = size_t(64) << 10;  // a card maps whole pages

size_t piece_slots(const Pool & pool, ggml_backend_dev_t card) {
    if (!card) {
        return pool.slots;
    }
    const size_t largest =
        std::min(kLargestPiece, ggml_backend_buft_get_max_size(ggml_backend_dev_buffer_type(card)) / 2);
    return std::max<size_t>(1, std::min(largest / pool.slot_bytes, pool.slots / kFewestPieces));
}

}  // namespace

SlotMemory::SlotMemory(const Pool & pool, ggml_backend_dev_t card)
    : pool_(pool),
      card_(card),
      piece_slots_(piece_slots(pool, card)),
      pieces_((pool.slots + piece_slots_ - 1) / piece_slots_) {
    if (!card) {
        pieces_[0].pages = std::make_unique<Pages>(pool.slots * pool.slot_bytes);
        pieces_[0].data = pieces_[0].pages->data;
    }
}

// Metal and Vulkan map the host's own pages. CUDA and HIP compute from pinned memory, and give
// ordinary memory in its place when they have no more.
SlotMemory::Piece SlotMemory::map(size_t bytes) const {
    Piece piece;
    if (card_->iface.buffer_from_host_ptr) {
        piece.pages = std::make_unique<Pages>(GGML_PAD(bytes, kLargestPage));
        piece.buffer.reset(ggml_backend_dev_buffer_from_host_ptr(card_, piece.pages->data,
                                                                 piece.pages->size, pool_.slot_bytes));
        piece.data = piece.pages->data;
    } else if (ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(card_)) {
        piece.buffer.reset(ggml_backend_buft_alloc_buffer(pinned, bytes + kBlock));
        if (!piece.buffer || piece.buffer->buft != pinned) {
            return {};
        }
        const auto base = uintptr_t(ggml_backend_buffer_get_base(piece.buffer.get()));
        piece.data = reinterpret_cast<char *>(GGML_PAD(base, kBlock));
    }
    if (!piece.buffer || !piece.buffer->context) {  // Metal fails with a buffer that cannot be freed
        static_cast<void>(piece.buffer.release());
        return {};
    }
    ggml_backend_buffer_set_usage(piece.buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    return piece;
}

bool SlotMemory::open(size_t slot) {
    Piece & piece = pieces_[slot / piece_slots_];
    if (!piece.data) {
        const size_t first = slot - slot % piece_slots_;
        piece = map(std::min(piece_slots_, pool_.slots - first) * pool_.slot_bytes);
    }
    return piece.data;
}

char * SlotMemory::at(size_t slot) const {
    return pieces_[slot / piece_slots_].data + slot % piece_slots_ * pool_.slot_bytes;
}

Span SlotMemory::on_card(size_t slot, const char * address) const {
    const Piece & piece = pieces_[slot / piece_slots_];
    char * base = static_cast<char *>(ggml_backend_buffer_get_base(piece.buffer.get()));
    return {piece.buffer.get(), base + (address - (piece.pages ? piece.data : base))};
}

bool SlotMemory::wants_front(const Stack & stack, int expert) const {
    if (!card_) {
        return false;
    }
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(card_);
    ggml_tensor one{};
    one.type = ggml_type(stack.type);
    one.ne[0] = stack.columns;
    one.ne[1] = stack.rows;
    one.ne[2] = one.ne[3] = 1;
    one.nb[0] = ggml_type_size(one.type);
    one.nb[1] = ggml_row_size(one.type, stack.columns);
    one.nb[2] = one.nb[3] = stack.expert_bytes;
    const bool reads_past_end = ggml_backend_buft_get_alloc_size(type, &one) > stack.expert_bytes;
    return reads_past_end || stack.offset_of(expert) % ggml_backend_buft_get_alignment(type);
}

size_t SlotMemory::round_down(size_t slots) const {
    return card_ && slots < pool_.slots ? slots - slots % piece_slots_ : slots;
}

void SlotMemory::discard(size_t first, size_t last) {
    if (!card_) {
        pieces_[0].pages->discard(first * pool_.slot_bytes, last * pool_.slot_bytes);
    }
}

void SlotMemory::close_from(size_t first) {
    for (size_t at = (first + piece_slots_ - 1) / piece_slots_; card_ && at < pieces_.size(); at++) {
        const Piece closed = std::exchange(pieces_[at], {});
    }
}

}  // namespace billet
