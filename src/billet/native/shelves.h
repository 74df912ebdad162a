// Stacks of expert slots in a device's memory.
#pragma once

#include <ggml-cpp.h>

#include <vector>

#include "config.h"
#include "span.h"

namespace billet {

// A layer's stacks, with one slot for each expert that the device holds of it.
using Shelf = std::vector<ggml_tensor *>;

class Shelves {
public:
    // A shelf for each layer, with that many slots. One with none is empty.
    Shelves(ggml_backend_buffer_type_t type, const std::vector<std::pair<const Layer *, int>> & sizes);

    // For slots that may stay empty. CUDA reads past the end of a row, and so into the next slot,
    // where a NaN would spread.
    void clear() { ggml_backend_buffer_clear(buffer_.get(), 0); }

    const Shelf & operator[](size_t index) const { return shelves_[index]; }

private:
    ggml_context_ptr context_;
    ggml_backend_buffer_ptr buffer_;
    std::vector<Shelf> shelves_;
};

ExpertData spans_of(const Shelf & shelf);

}  // namespace billet
