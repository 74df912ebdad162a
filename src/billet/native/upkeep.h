// The arena's work that no token waits for: the warm start, and giving memory back.
#pragma once

#include <condition_variable>
#include <thread>

#include "slots.h"
#include "startup.h"

namespace billet {

class Upkeep {
public:
    // `warm` lists layers and experts to read into the free slots, the first first. That waits for
    // the end of `startup`, which it would slow.
    Upkeep(Slots & slots, Counters & counters, Startup & startup,
           std::deque<std::pair<size_t, int>> warm);
    ~Upkeep();

private:
    void run();
    void warm_some();

    Slots & slots_;
    Counters & counters_;
    Startup & startup_;
    std::deque<std::pair<size_t, int>> warm_, coming_;
    std::mutex mutex_;
    std::condition_variable stop_;
    bool stopping_ = false;
    std::thread thread_;
};

}  // namespace billet
