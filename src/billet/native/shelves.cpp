#include "shelves.h"

#include <algorithm>

#include "counters.h"

namespace billet {

Shelves::Shelves(ggml_backend_buffer_type_t type, const std::vector<std::pair<const Layer *, int>> & sizes) {
    size_t tensors = 0;
    for (const auto & [layer, slots] : sizes) {
        tensors += slots ? layer->stacks.size() : 0;
    }
    context_.reset(ggml_init({tensors * ggml_tensor_overhead(), nullptr, /*no_alloc=*/true}));
    size_t bytes = 0;
    for (const auto & [layer, slots] : sizes) {
        Shelf & shelf = shelves_.emplace_back();
        for (size_t i = 0; slots && i < layer->stacks.size(); i++) {
            const Stack & stack = layer->stacks[i];
            shelf.push_back(ggml_new_tensor_3d(context_.get(), ggml_type(stack.type), stack.columns,
                                               stack.rows, slots));
            bytes += ggml_nbytes(ggml_set_name(shelf.back(), stack.name.c_str()));
        }
    }
    if (tensors) {
        buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(context_.get(), type));
        if (!buffer_) {
            throw CardFull(std::string(ggml_backend_buft_name(type)) + " has no room for " +
                           std::to_string(bytes) + " bytes of experts");
        }
        ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
}

ExpertData spans_of(const Shelf & shelf) {
    ExpertData spans(shelf.size());
    std::transform(shelf.begin(), shelf.end(), spans.begin(), span_of);
    return spans;
}

}  // namespace billet
