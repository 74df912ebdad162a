// The memory of one pool's slots: plain pages, or pieces that a card computes from in place.
//
// A card keeps all of a piece in memory for as long as it maps it. So a piece is opened when its
// first slot is needed, and is given back whole.
#pragma once

#include <ggml-cpp.h>

#include <memory>

#include "config.h"
#include "pages.h"
#include "span.h"

namespace billet {

class SlotMemory {
public:
    // With no `card`, plain pages.
    SlotMemory(const Pool & pool, ggml_backend_dev_t card);

    // False if the card cannot map the slot's piece.
    bool open(size_t slot);
    char * at(size_t slot) const;
    // An address in an open slot, as the card knows it. Vulkan's are not the host's.
    Span on_card(size_t slot, const char * address) const;

    // Whether the card needs this expert's stack at the start of its blocks, with zeros after it.
    bool wants_front(const Stack & stack, int expert) const;

    // The most slots, up to `slots`, beyond which all memory can be given back.
    size_t round_down(size_t slots) const;

    // Both give memory back, each where it can: of the slots [first, last), and of all from `first`.
    void discard(size_t first, size_t last);
    void close_from(size_t first);

private:
    struct Piece {
        std::unique_ptr<Pages> pages;
        ggml_backend_buffer_ptr buffer;  // after `pages`, so that it goes first
        char * data = nullptr;
    };

    Piece map(size_t bytes) const;

    const Pool & pool_;
    const ggml_backend_dev_t card_;
    const size_t piece_slots_;
    std::vector<Piece> pieces_;
};

}  // namespace billet
