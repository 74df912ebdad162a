#include "dealer.h"

#include <ggml-impl.h>
#include <ggml-rpc.h>

#include <algorithm>

namespace billet {
namespace {

// While it lives, the counters show that the engine waits for `store`, if that is a remote.
class Awaiting {
public:
    Awaiting(Counters & counters, const Config & config, size_t store)
        : awaited_(counters.awaited), bit_(store < config.remotes.size() ? 1u << store : 0) {
        awaited_ |= bit_;
    }
    ~Awaiting() { awaited_ &= ~bit_; }

private:
    Counters::Count & awaited_;
    const uint64_t bit_;
};

}  // namespace

Dealer::Dealer(const Config & config, const Claims & claims, Counters & counters)
    : config_(config), claims_(claims), counters_(counters), startup_(config.starting) {
    if (config.remotes.size() > Counters::kMostRemotes) {
        throw std::runtime_error("there are too many remotes");
    }
    if (!config.trace.empty()) {
        trace_.open(config.trace, std::ios::app);
    }
}

template <typename Action>
bool Dealer::guarded(Action action) {
    std::lock_guard lock(mutex_);
    try {
        if (!counters_.failed) {
            action();
            return true;
        }
    } catch (const std::exception & error) {
        counters_.fail(error);
    }
    GGML_LOG_ERROR("billet: error: %s\n", counters_.failure);
    return false;
}

bool Dealer::load() {
    return guarded([&] {
        if (!arena_) {
            make_stores();
            fill_stores();
            start_upkeep();
        }
    });
}

void Dealer::make_stores() {
    for (const std::string & path : config_.files) {
        counters_.buffered_files += !files_.emplace_back(path).direct();
    }
    for (const Share & remote : config_.remotes) {
        const Awaiting awaiting(counters_, config_, devices_.size());
        devices_.emplace_back(config_, remote, ggml_backend_rpc_init(remote.device.c_str(), 0),
                              counters_, devices_.size());
    }
    arena_ = std::make_unique<Arena>(config_, files_, counters_);
    residency_ = std::make_unique<Residency>(config_, arena_->slots(), counters_);
    if (config_.read_ahead) {
        lookahead_ = std::make_unique<Lookahead>(config_, files_);
    }
    for (const Share & card : config_.cards) {
        devices_.emplace_back(config_, card, ggml_backend_init_by_name(card.device.c_str(), nullptr),
                              counters_, std::nullopt);
        for (const Holding & holding : card.holdings) {
            if (config_.residency && holding.count && arena_->serves(holding.layer, 0)) {
                residency_->watch(holding.layer, devices_.back());
            }
        }
    }
    for (DeviceStore & device : devices_) {
        stores_.push_back(&device);
    }
    stores_.push_back(arena_.get());
}

void Dealer::fill_stores() {
    std::vector<std::vector<int>> preloaded(config_.layers.size());
    uint64_t total = 0;
    for (size_t layer = 0; layer < config_.layers.size(); layer++) {
        for (int expert = 0; expert < config_.experts; expert++) {
            const bool on_host = owner(layer, expert) == devices_.size();
            if (on_host && config_.preload) {
                preloaded[layer].push_back(expert);
            }
            total += !on_host || config_.preload ? config_.layers[layer].expert_bytes() : 0;
        }
    }
    counters_.load_total_bytes = total;

    std::vector<std::future<void>> loads;
    for (DeviceStore & device : devices_) {
        loads.push_back(std::async(std::launch::async, [this, &device, i = loads.size()] {
            const Awaiting awaiting(counters_, config_, i);
            device.load(files_);
        }));
    }
    for (auto & load : loads) {
        load.get();
    }
    for (size_t layer = 0; layer < preloaded.size(); layer++) {
        arena_->preload(layer, preloaded[layer], counters_.load_bytes);
    }
}

void Dealer::start_upkeep() {
    std::deque<std::pair<size_t, int>> warm;
    for (size_t layer = 0; layer < config_.layers.size(); layer++) {
        for (int expert = 0; expert < int(config_.layers[layer].usage.size()); expert++) {
            if (config_.layers[layer].usage[size_t(expert)] > 0 && owner(layer, expert) == devices_.size()) {
                warm.emplace_back(layer, expert);
            }
        }
    }
    const auto usage = [&](auto id) { return config_.layers[id.first].usage[size_t(id.second)]; };
    std::stable_sort(warm.begin(), warm.end(), [&](auto a, auto b) { return usage(a) > usage(b); });
    // A card that has mapped the arena would go on reading the pages that were given back.
    upkeep_ = std::make_unique<Upkeep>(arena_->slots(), counters_, startup_, std::move(warm),
                                       !arena_->kernels().card_maps_arena());
}

size_t Dealer::owner(size_t layer, int expert) const {
    for (size_t i = 0; i < stores_.size(); i++) {
        if (stores_[i]->serves(layer, expert)) {
            return i;
        }
    }
    throw std::runtime_error("expert " + std::to_string(expert) + " has no store");
}

ggml_status Dealer::compute(ggml_cgraph * graph, Threads threads) {
    const bool done = guarded([&] {
        if (!arena_) {
            throw std::runtime_error("the model was not mapped; the backend needs -lm mmap");
        }
        arena_->kernels().use(threads);
        if (const auto chain = Chain::find(claims_, graph, 0, graph->n_nodes)) {
            deal(*chain);
        } else {
            compute_apart(graph);
        }
    });
    return done ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED;
}

// The scheduler does not promise whole chains: an adapter's operations, for one, cut them.
void Dealer::compute_apart(ggml_cgraph * graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        if (ggml_op_is_empty(node->op) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) {
            continue;
        }
        ggml_cgraph one = *graph;
        one.nodes += i;
        one.n_nodes = 1;
        if (const auto chain = Chain::find(claims_, graph, i, i + 1)) {
            deal(*chain);
        } else if (claims_.projection(node) ||
                   ggml_backend_graph_compute(arena_->kernels().cpu(), &one) != GGML_STATUS_SUCCESS) {
            throw std::runtime_error(std::string("cannot compute ") + node->name);
        }
    }
}

void Dealer::deal(const Chain & chain) {
    if (ggml_is_empty(chain.ids)) {
        return;  // the last layer of a batch from which no logits are wanted
    }
    const Layer & layer = config_.layers[chain.layer];
    for (const Step & step : chain.steps) {
        if (step.kind == Step::Kind::Projection &&
            (step.tensor->src[0]->nb[2] != layer.stacks[step.stack].expert_bytes ||
             step.tensor->src[0]->type != layer.stacks[step.stack].type)) {
            throw std::runtime_error(layer.stacks[step.stack].name + " is not as it was planned");
        }
    }
    (chain.stacks == layer.all_stacks() ? counters_.whole_chains : counters_.fallbacks)++;

    const Batch batch(chain, config_.experts, spare_);
    const bool serving = startup_.is_over();
    arena_->keep_misses(serving);
    if (serving && chain.stacks & 1) {  // once a layer, however the chain was cut
        note_uses(batch);
    }
    std::vector<std::vector<const Group *>> shares(stores_.size());
    for (const Group & group : batch.groups) {
        shares[owner(chain.layer, group.expert)].push_back(&group);
    }
    uint64_t messages = 0;
    for (size_t i = 0; i < stores_.size(); i++) {
        if (!shares[i].empty()) {
            const Awaiting awaiting(counters_, config_, i);
            stores_[i]->start(batch, shares[i]);
            messages += i < config_.remotes.size() ? 2 : 0;
        }
    }
    counters_.most_messages = std::max<uint64_t>(counters_.most_messages, messages);
    if (shares.back().empty()) {
        arena_->slots().withdraw_guesses();
    }
    if (serving && lookahead_ && chain.stacks == layer.all_stacks()) {
        read_ahead(batch);
    }
    // The arena is last, and computes on this thread while the others work elsewhere.
    for (size_t i = stores_.size(); i-- > 0;) {
        if (!shares[i].empty()) {
            const Awaiting awaiting(counters_, config_, i);
            stores_[i]->finish(batch);
        }
    }
    residency_->advance(batch, step_);
}

void Dealer::read_ahead(const Batch & batch) {
    lookahead_->learn(batch);
    const size_t next = batch.chain.layer + 1;
    if (next == config_.layers.size() || !arena_->serves(next, 0)) {
        return;
    }
    Slots & slots = arena_->slots();
    const auto elsewhere = [&](int expert) { return owner(next, expert) < devices_.size(); };
    std::vector<int> experts = lookahead_->guess(batch, arena_->kernels().cpu(), [&](int expert) {
        return !elsewhere(expert) && !slots.has_slot(next, expert);
    });
    experts.erase(std::remove_if(experts.begin(), experts.end(), elsewhere), experts.end());
    slots.read_ahead(next, experts);
}

void Dealer::note_uses(const Batch & batch) {
    step_ += batch.chain.layer <= last_layer_;
    last_layer_ = batch.chain.layer;
    for (const Group & group : batch.groups) {
        counters_.cell(last_layer_ * config_.experts + group.expert).uses += uint32_t(group.pairs.size());
    }
    arena_->note_uses(batch);
    residency_->note_uses(batch, step_);
    if (trace_.is_open()) {
        trace_ << config_.layers[last_layer_].index << ' ' << batch.tokens;
        for (const Group & group : batch.groups) {
            trace_ << ' ' << group.expert << ':' << group.pairs.size();
        }
        trace_ << std::endl;
    }
}

}  // namespace billet
