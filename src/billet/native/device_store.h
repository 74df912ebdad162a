// The store of a card or of a remote node: a fixed number of ids of each layer, in its own memory.
#pragma once

#include <deque>

#include "card.h"
#include "model_file.h"
#include "shelves.h"
#include "store.h"

namespace billet {

class DeviceStore : public Store {
public:
    static constexpr int kNone = -1;

    // Sends the share's experts to the device.
    void load(const std::deque<ModelFile> & files);

    bool serves(size_t layer, int expert) const override { return slot(layer, expert) != kNone; }
    int slot(size_t layer, int expert) const { return slots_[layer * config_.experts + expert]; }

    // Gives a slot to another expert, or to kNone.
    void assign(size_t layer, int slot, int expert);

    const std::vector<int> & experts(size_t layer) const { return experts_[layer]; }  // by slot
    const Shelf & shelf(size_t layer) const { return shelves_[layer]; }

protected:
    DeviceStore(const Config & config, const Share & share, ggml_backend_buffer_type_t type,
                Counters & counters, Counters::Cell::Device kind);

    Part empty_part(size_t layer) const { return {spans_of(shelf(layer)), int64_t(experts(layer).size())}; }

    Counters & counters_;

private:
    const Config & config_;
    const Counters::Cell::Device kind_;
    Shelves shelves_;
    std::vector<int> slots_;
    std::vector<std::vector<int>> experts_;
};

class CardStore : public DeviceStore {
public:
    CardStore(const Config & config, Card & of, Counters & counters);

    void start(const Batch & batch, const std::vector<const Group *> & groups) override;
    void finish(const Batch &) override {}

    Card & card;
};

class RemoteStore : public DeviceStore {
public:
    // `number` is its place in Config::remotes.
    RemoteStore(const Config & config, size_t number, Lane lane, Counters & counters);

    void start(const Batch & batch, const std::vector<const Group *> & groups) override;
    void finish(const Batch & batch) override { lane_.finish(batch); }

private:
    const size_t number_;
    Lane lane_;
};

}  // namespace billet
