// Takes the nodes that the scheduler hands over, and deals each chain's experts out to the stores.
#pragma once

#include <fstream>
#include <memory>
#include <mutex>

#include "arena.h"
#include "lookahead.h"
#include "residency.h"
#include "upkeep.h"

namespace billet {

// After one failure every call fails: a store may hold half an expert.
class Dealer {
public:
    Dealer(const Config & config, const Claims & claims, Counters & counters);

    // Makes the stores and fills those that start full. Later calls do nothing.
    bool load();

    ggml_status compute(ggml_cgraph * graph, Threads threads);

private:
    template <typename Action>
    bool guarded(Action action);
    void make_stores();
    void fill_stores();
    void start_upkeep();
    void compute_apart(ggml_cgraph * graph);
    void deal(const Chain & chain);
    void note_uses(const Batch & batch);
    void read_ahead(const Batch & batch);
    size_t owner(size_t layer, int expert) const;

    const Config & config_;
    const Claims & claims_;
    Counters & counters_;
    Startup startup_;
    std::mutex mutex_;  // a draft's context shares the stores
    std::deque<ModelFile> files_;
    std::deque<DeviceStore> devices_;  // the remotes, then the cards
    std::unique_ptr<Arena> arena_;
    std::vector<Store *> stores_;  // the devices, then the arena; the first to serve an id gets it
    std::unique_ptr<Residency> residency_;
    std::unique_ptr<Lookahead> lookahead_;
    std::unique_ptr<Upkeep> upkeep_;
    std::vector<std::vector<char>> spare_;
    size_t step_ = 0, last_layer_ = 0;
    std::ofstream trace_;
};

}  // namespace billet
