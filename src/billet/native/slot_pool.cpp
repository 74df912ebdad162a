#include "slot_pool.h"

namespace billet {
namespace {

constexpr float kLeastChance = 1e-12f;  // averages stop here, short of the slow denormal numbers

}  // namespace

SlotPool::SlotPool(size_t slots, size_t layers, size_t experts)
    : experts_(experts), limit_(slots), entries_(layers * experts), keys_(slots), coldest_(layers) {
    for (size_t slot = 0; slot < slots; slot++) {
        free_.insert(free_.end(), slot);
    }
}

void SlotPool::note_uses(size_t layer, const std::vector<std::pair<int, double>> & shares) {
    Entry * entries = &entries_[layer * experts_];
    for (size_t id = 0; id < experts_; id++) {
        entries[id].recent = std::max(kLeastChance, entries[id].recent * kRecentDecay);
        entries[id].lasting = std::max(kLeastChance, entries[id].lasting * kLastingDecay);
    }
    for (const auto & [id, share] : shares) {
        entries[id].recent += float(share) * (1 - kRecentDecay);
        entries[id].lasting += float(share) * (1 - kLastingDecay);
    }
    current_layer_ = layer;
    coldest_[layer].stale = true;
}

void SlotPool::expect(size_t layer, const std::vector<float> & chances) {
    for (size_t id = 0; id < experts_; id++) {
        Entry & entry = entries_[layer * experts_ + id];
        entry.recent = entry.lasting = kEarlierWeight * chances.at(id);
    }
}

bool SlotPool::pin(size_t key) {
    Entry & entry = entries_[key];
    entry.pins += entry.slot.has_value();
    coldest_[key / experts_].stale = true;
    return entry.slot.has_value();
}

void SlotPool::release(size_t key) {
    entries_[key].pins--;
    coldest_[key / experts_].stale = true;
}

size_t SlotPool::take(size_t key) {
    const size_t slot = free_.extract(free_.begin()).value();
    keys_[slot] = key;
    entries_[key].slot = slot;
    entries_[key].pins = 1;
    return slot;
}

// An expert is next needed after its layer comes round, and (1 - chance) / chance rounds more.
std::optional<size_t> SlotPool::coldest() {
    const size_t layers = coldest_.size();
    std::optional<size_t> furthest;
    double most_rounds = 0;
    for (size_t ahead = 1; ahead <= layers; ahead++) {
        if (const auto key = coldest_of((current_layer_ + ahead) % layers)) {
            const double chance = std::max(kLeastChance, entries_[*key].chance());
            const double rounds = double(ahead) / double(layers) + 1 / chance;
            if (rounds > most_rounds) {
                furthest = key;
                most_rounds = rounds;
            }
        }
    }
    return furthest;
}

std::optional<size_t> SlotPool::coldest_of(size_t layer) {
    auto & [coldest, stale] = coldest_[layer];
    if (std::exchange(stale, false)) {
        coldest.reset();
        for (size_t key = layer * experts_; key < (layer + 1) * experts_; key++) {
            const Entry & entry = entries_[key];
            if (entry.slot && *entry.slot < limit_ && !entry.pins &&
                (!coldest || entry.chance() < entries_[*coldest].chance())) {
                coldest = key;
            }
        }
    }
    return coldest;
}

bool SlotPool::forget(size_t key) {
    Entry & entry = entries_[key];
    if (!entry.slot || entry.pins) {
        return false;
    }
    keys_[*entry.slot].reset();
    free_.insert(*std::exchange(entry.slot, std::nullopt));
    coldest_[key / experts_].stale = true;
    return true;
}

void SlotPool::set_limit(size_t limit) {
    if (std::exchange(limit_, limit) != limit) {
        coldest_.assign(coldest_.size(), {});
    }
}

}  // namespace billet
