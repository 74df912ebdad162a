#include "upkeep.h"

namespace billet {
namespace {

constexpr size_t kWarming = 8;  // experts at a time
constexpr std::chrono::milliseconds kWarmingPause(2), kPause(20);

}  // namespace

Upkeep::Upkeep(Slots & slots, Counters & counters, Startup & startup,
               std::deque<std::pair<size_t, int>> warm)
    : slots_(slots), counters_(counters), startup_(startup), warm_(std::move(warm)) {
    counters.warming = warm_.size();
    thread_ = std::thread([this] { run(); });
}

Upkeep::~Upkeep() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    stop_.notify_one();
    thread_.join();
}

void Upkeep::run() try {
    std::unique_lock lock(mutex_);
    do {
        slots_.poll();
        slots_.withhold(counters_.withheld_bytes);
        if (startup_.is_over()) {
            warm_some();
        }
    } while (!stop_.wait_for(lock, coming_.empty() ? kPause : kWarmingPause, [&] { return stopping_; }));
} catch (const std::exception & error) {
    counters_.fail(error);
}

void Upkeep::warm_some() {
    while (!coming_.empty() && !slots_.is_loading(coming_.front().first, coming_.front().second)) {
        coming_.pop_front();
    }
    for (; !warm_.empty() && coming_.size() < kWarming; warm_.pop_front()) {
        if (slots_.fill(warm_.front().first, warm_.front().second, Urgency::Warm)) {
            coming_.push_back(warm_.front());
        }
    }
    counters_.warming = coming_.size() + warm_.size();
}

}  // namespace billet
