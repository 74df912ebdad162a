#include "slots.h"

#include <algorithm>

namespace billet {
namespace {

constexpr size_t kSlotsForEachGuess = 8;  // so guesses displace only the coldest experts

}  // namespace

Slots::Memory::Memory(const Pool & planned, const Config & config, ggml_backend_dev_t card)
    : plan(planned),
      policy(plan.slots, config.layers.size(), size_t(config.experts)),
      pages(plan, card),
      slots(plan.slots),
      touched(plan.slots),
      most(plan.slots) {}

Slots::Slots(const Config & config, const std::deque<ModelFile> & files, Counters & counters,
             ggml_backend_dev_t card)
    : config_(config), files_(files), counters_(counters), queue_(config.readers) {
    for (const Pool & pool : config.pools) {
        pools_.emplace_back(pool, config, card);
    }
    for (size_t index = 0; index < config.layers.size(); index++) {
        const Layer & layer = config.layers[index];
        size_t bytes = 0;
        for (const Stack & stack : layer.stacks) {
            bytes += blocks_for(stack.expert_bytes);
        }
        if (layer.pool >= 0 && bytes != config.pools.at(size_t(layer.pool)).slot_bytes) {
            throw std::runtime_error("layer " + std::to_string(layer.index) + " fits no slot");
        }
        if (layer.pool >= 0 && !layer.usage.empty()) {
            pool_of(index).policy.expect(index, layer.usage);
        }
    }
    withhold(0);
}

Slots::Found Slots::find(size_t layer, int expert, unsigned stacks) {
    std::lock_guard lock(mutex_);
    const size_t key = key_of(layer, expert);
    if (!memory_of(key).policy.pin(key)) {
        return Found::Absent;
    }
    const auto guess = std::find(guesses_.begin(), guesses_.end(), key);
    const bool guessed = guess != guesses_.end();
    if (guessed) {
        guesses_.erase(guess);
        memory_of(key).policy.release(key);
    }
    if (slot_of(key).loading) {
        queue_.hurry(key);
    }
    request(key, stacks, Urgency::Demand);
    return slot_of(key).loading ? Found::Coming : guessed ? Found::ReadAhead : Found::Held;
}

bool Slots::fetch(size_t layer, int expert, unsigned stacks) {
    std::lock_guard lock(mutex_);
    const size_t key = key_of(layer, expert);
    if (memory_of(key).policy.pin(key)) {  // the warm start came to it meanwhile
        queue_.hurry(key);
    } else if (!take(key)) {
        withdraw();
        if (!take(key)) {
            return false;
        }
    }
    request(key, stacks, Urgency::Demand);
    return true;
}

bool Slots::fill(size_t layer, int expert, Urgency urgency) {
    std::lock_guard lock(mutex_);
    const size_t key = key_of(layer, expert);
    SlotPool & policy = memory_of(key).policy;
    if (policy.slot(key) || !has_free_slot(memory_of(key))) {
        return false;
    }
    take(key);
    request(key, layer_of(key).all_stacks(), urgency);
    policy.release(key);
    return true;
}

bool Slots::pin_whole(size_t layer, int expert) {
    std::lock_guard lock(mutex_);
    const size_t key = key_of(layer, expert);
    SlotPool & policy = memory_of(key).policy;
    return policy.slot(key) && !slot_of(key).loading &&
           slot_of(key).stacks == layer_of(key).all_stacks() && policy.pin(key);
}

void Slots::release(size_t layer, int expert) {
    std::lock_guard lock(mutex_);
    pool_of(layer).policy.release(key_of(layer, expert));
}

void Slots::forget(size_t layer, int expert) {
    std::lock_guard lock(mutex_);
    pool_of(layer).policy.release(key_of(layer, expert));
    drop(key_of(layer, expert));
}

void Slots::read_ahead(size_t layer, const std::vector<int> & experts) {
    std::lock_guard lock(mutex_);
    SlotPool & policy = pool_of(layer).policy;
    std::vector<size_t> pinned, absent;
    for (const int expert : experts) {  // one guess must not evict another
        const size_t key = key_of(layer, expert);
        (policy.pin(key) ? pinned : absent).push_back(key);
    }
    for (const size_t key : absent) {
        if (guesses_.size() < policy.limit() / kSlotsForEachGuess && take(key)) {
            request(key, layer_of(key).all_stacks(), Urgency::Ahead);
            counters_.ahead_bytes += layer_of(key).expert_bytes();
            guesses_.push_back(key);
        }
    }
    for (const size_t key : pinned) {
        policy.release(key);
    }
}

void Slots::withdraw_guesses() {
    std::lock_guard lock(mutex_);
    withdraw();
}

void Slots::withdraw() {
    for (const size_t key : std::exchange(guesses_, {})) {
        memory_of(key).policy.release(key);
        const auto & stacks = layer_of(key).stacks;
        uint64_t unread = 0;
        for (const Read & read : queue_.withdraw(key)) {
            for (size_t i = 0; i < stacks.size(); i++) {
                slot_of(key).stacks &= ~(unsigned(read.blocks == blocks(key, i)) << i);
            }
            unread += read.bytes;
        }
        counters_.bytes_read -= unread;
        counters_.ahead_bytes -= unread;
        counters_.wasted_bytes += layer_of(key).expert_bytes() - unread;
    }
    take_in(queue_.collect(false));
}

void Slots::poll() {
    std::lock_guard lock(mutex_);
    take_in(queue_.collect(false));
}

void Slots::wait(size_t seen) {
    std::lock_guard lock(mutex_);
    take_in(queue_.collect(landings_ == seen));
}

size_t Slots::landings() {
    std::lock_guard lock(mutex_);
    return landings_;
}

bool Slots::has_slot(size_t layer, int expert) {
    std::lock_guard lock(mutex_);
    return pool_of(layer).policy.slot(key_of(layer, expert)).has_value();
}

bool Slots::is_loading(size_t layer, int expert) {
    std::lock_guard lock(mutex_);
    const size_t key = key_of(layer, expert);
    return memory_of(key).policy.slot(key) && slot_of(key).loading;
}

ExpertData Slots::data(size_t layer, int expert, bool on_card) {
    std::lock_guard lock(mutex_);
    const size_t key = key_of(layer, expert);
    const SlotMemory & pages = memory_of(key).pages;
    ExpertData starts;
    for (const Stack & stack : config_.layers[layer].stacks) {
        const size_t lead = pages.wants_front(stack, expert) ? 0 : stack.offset_of(expert) % kBlock;
        char * start = blocks(key, starts.size()) + lead;
        starts.push_back(on_card ? pages.on_card(*memory_of(key).policy.slot(key), start) : Span{nullptr, start});
    }
    return starts;
}

size_t Slots::usable(size_t layer) {
    std::lock_guard lock(mutex_);
    return pool_of(layer).policy.limit();
}

void Slots::note_uses(size_t layer, const std::vector<std::pair<int, double>> & shares) {
    std::lock_guard lock(mutex_);
    pool_of(layer).policy.note_uses(layer, shares);
}

// The last slots go, whatever they hold. That frees whole huge pages at once, and the hot experts
// among them come back with one miss each.
void Slots::withhold(uint64_t bytes) {
    std::lock_guard lock(mutex_);
    uint64_t planned = 0, usable = 0;
    for (const Memory & pool : pools_) {
        planned += pool.plan.slots * pool.plan.slot_bytes;
    }
    for (Memory & pool : pools_) {
        const double kept = 1 - double(std::min(bytes, planned)) / double(planned);
        const size_t wanted = pool.pages.round_down(size_t(kept * double(pool.plan.slots)));
        const size_t limit = std::max(pool.plan.least_slots, std::min(wanted, pool.most));
        pool.policy.set_limit(limit);
        usable += limit;
        size_t end = pool.touched = std::max(pool.touched, limit);
        for (size_t slot = end; slot-- > limit;) {
            if (const auto key = pool.policy.key_in(slot)) {
                drop(*key);
            }
            const bool pinned = pool.policy.key_in(slot).has_value();
            if (pinned || slot == limit) {
                pool.pages.discard(slot + pinned, end);
                pool.touched = end == pool.touched ? slot + pinned : pool.touched;
                end = slot;
            }
        }
        pool.pages.close_from(pool.touched);
    }
    counters_.arena_slots = usable;
}

// If the card cannot map another piece, the arena stays at the size that it has reached.
bool Slots::has_free_slot(Memory & memory) {
    if (!memory.policy.has_free_slot()) {
        return false;
    }
    const size_t slot = memory.policy.next_free_slot();
    if (memory.pages.open(slot)) {
        return true;
    }
    if (slot < memory.plan.least_slots) {
        throw CardFull("the card cannot map the arena");
    }
    memory.policy.set_limit(memory.most = slot);
    return false;
}

bool Slots::take(size_t key) {
    Memory & memory = memory_of(key);
    if (!has_free_slot(memory)) {
        const auto coldest = memory.policy.coldest();
        if (!coldest) {
            return false;
        }
        drop(*coldest);
        counters_.evictions++;
    }
    memory.slots[memory.policy.take(key)] = {};
    counters_.arena_bytes += memory.plan.slot_bytes;
    counters_.cell(key).in_arena = true;
    return true;
}

// Frees an expert's slot, unless it is pinned.
void Slots::drop(size_t key) {
    if (memory_of(key).policy.forget(key)) {
        counters_.arena_bytes -= memory_of(key).plan.slot_bytes;
        counters_.cell(key).in_arena = false;
    }
}

// Asks for those of `stacks` that the slot lacks. From here on it counts as having them.
void Slots::request(size_t key, unsigned stacks, Urgency urgency) {
    Slot & slot = slot_of(key);
    std::vector<Read> reads;
    for (size_t i = 0; i < layer_of(key).stacks.size(); i++) {
        const Stack & stack = layer_of(key).stacks[i];
        if ((stacks & ~slot.stacks) >> i & 1) {
            const int expert = int(key % config_.experts);
            reads.push_back({&files_.at(stack.file), stack.offset_of(expert), stack.expert_bytes,
                             blocks(key, i), memory_of(key).pages.wants_front(stack, expert)});
            counters_.bytes_read += stack.expert_bytes;
        }
    }
    if (!reads.empty()) {
        slot.stacks |= stacks;
        if (!std::exchange(slot.loading, true)) {
            memory_of(key).policy.pin(key);
        }
        queue_.submit(key, reads, urgency);
    }
}

void Slots::take_in(const std::vector<size_t> & landed) {
    for (const size_t key : landed) {
        slot_of(key).loading = false;
        memory_of(key).policy.release(key);
        if (!slot_of(key).stacks) {
            drop(key);
        }
    }
    landings_ += landed.size();
}

char * Slots::blocks(size_t key, size_t stack) {
    const Memory & memory = memory_of(key);
    char * at = memory.pages.at(*memory.policy.slot(key));
    for (size_t before = 0; before < stack; before++) {
        at += blocks_for(layer_of(key).stacks[before].expert_bytes);
    }
    return at;
}

}  // namespace billet
