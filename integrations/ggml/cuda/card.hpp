// One of ggml's CUDA devices, and the plug-in's state for it.
#pragma once

#include <atomic>
#include <optional>

#include "../census.hpp"

namespace moeblas::ggml::cuda {

struct Card {
    explicit Card(Device* device) : decorated(device), stock(*device) {}

    Device* decorated;
    const Device stock;  // its table as ggml made it. The functions take `decorated`
    // llama.cpp tells buffer types apart by their names.
    const std::string type_name = std::string(stock.name(decorated)) + "_MOEBLAS";
    Census census;

    // Set once llama.cpp means to put weights on the card, if the checks pass.
    std::once_flag opening;
    std::optional<moeblas::Device> device;
    Api3::TypeTable own_type{};
    std::array<BufferType*, 2> extra_types{};  // ends with null
    bool may_capture = false;
    std::atomic<bool> is_open = false;

    // It rises whenever packed weights come or go, which makes captured graphs stale.
    std::atomic<int64_t> changes = 0;

    BufferType* stock_type() const { return stock.buffer_type(decorated); }
    int64_t free_bytes() const {
        size_t free = 0, total = 0;
        stock.memory(decorated, &free, &total);
        return static_cast<int64_t>(free);
    }
};

}  // namespace moeblas::ggml::cuda
