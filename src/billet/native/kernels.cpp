#include "kernels.h"

#include "timeline.h"

namespace billet {
namespace {

constexpr size_t kGraphExperts = 64;
// The CPU keeps 8 bytes for each row and slot of a stack, whether or not the slot is used.
constexpr size_t kMostRowsBySlots = size_t(512) << 10;

std::vector<Part> one_by_one(const std::vector<HostExpert> & experts) {
    std::vector<Part> parts;
    for (const HostExpert & expert : experts) {
        parts.push_back({expert.data, 1, {{expert.group, 0}}});
    }
    return parts;
}

}  // namespace

Kernels::Kernels(const Config & config, Counters & counters)
    : cpu(counters), config_(config), counters_(counters) {}

void Kernels::choose(Card * card, Staging * staging) {
    card_ = card;
    staging_ = staging;
}

size_t Kernels::most_experts() const { return staging_ ? size_t(Staging::kSlots) : kGraphExperts; }

void Kernels::compute(const Batch & batch, const std::vector<HostExpert> & experts) {
    if (staging_) {
        staging_->compute(batch, experts, cpu);
    } else if (card_) {
        card_->compute(batch, one_by_one(experts), nullptr);
        card_->bus.wait();
        counters_.in_place += experts.size();
    } else {
        timeline::mark("cpu begins", experts.size());
        cpu.lane().start(batch, as_one_stack(batch, experts));
        cpu.lane().finish(batch);
        timeline::mark("cpu ends", experts.size());
    }
}

// One stack, whose stride is the slot, spares the threads their meetings after every expert. It
// reaches experts that sit alike in their slots, as they do when a block divides their size.
std::vector<Part> Kernels::as_one_stack(const Batch & batch, const std::vector<HostExpert> & experts) const {
    const size_t slot_bytes = config_.pools[size_t(config_.layers[batch.chain.layer].pool)].slot_bytes;
    const auto lowest = std::min_element(experts.begin(), experts.end(), [](auto & a, auto & b) {
        return a.data[0].data < b.data[0].data;
    });
    Part all{lowest->data, 1, {}, slot_bytes};
    for (const HostExpert & expert : experts) {
        const size_t slot = size_t(expert.data[0].data - all.stacks[0].data) / slot_bytes;
        for (size_t i = 0; i < all.stacks.size(); i++) {
            if (expert.data[i].data != all.stacks[i].data + slot * slot_bytes) {
                return one_by_one(experts);
            }
        }
        all.groups.emplace_back(expert.group, int32_t(slot));
        all.slots = std::max(all.slots, int64_t(slot) + 1);
    }
    return size_t(all.slots * all.rows()) <= kMostRowsBySlots ? std::vector{all} : one_by_one(experts);
}

}  // namespace billet
