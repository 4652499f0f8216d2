#include "decorator.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <list>

#include "../host.hpp"
#include "session.hpp"

namespace moeblas::ggml::cuda {
namespace {

// Never destroyed: the host may free its back ends from a static destructor.
struct Decoration {
    decltype(Registry::find_function) stock_find_function;
    std::list<Card> cards;
    std::mutex mutex;
    std::map<const Backend*, std::unique_ptr<Session>> sessions;
};
Decoration* decoration = nullptr;

Card* find_card(const Device* device) {
    const auto found = std::ranges::find(decoration->cards, device, &Card::decorated);
    return found != decoration->cards.end() ? &*found : nullptr;
}

Session& session_of(const Backend* backend) {
    const std::scoped_lock lock(decoration->mutex);
    return *decoration->sessions.at(backend);
}

bool has_feature(Registry* registry, std::string_view name) {
    auto* list = reinterpret_cast<Feature* (*)(Registry*)>(decoration->stock_find_function(registry, kFeaturesName));
    for (const Feature* feature = list != nullptr ? list(registry) : nullptr;
         feature != nullptr && feature->name != nullptr; ++feature) {
        if (feature->name == name) return true;
    }
    return false;
}

// One of the driver's CU_DEVICE_ATTRIBUTE numbers, or 0 if it has no such card.
int attribute_of(int index, int attribute) {
    int device = 0;
    int value = 0;
    return call<int>("cuDeviceGet", &device, index) == 0 &&
                   call<int>("cuDeviceGetAttribute", &value, attribute, device) == 0
               ? value
               : 0;
}

// Without it, ggml's pool of temporary memory frees what a captured graph still uses.
bool has_virtual_memory(Registry* registry, int index) {
    constexpr int kVirtualMemoryManagementSupported = 102;
    return !has_feature(registry, "NO_VMM") && attribute_of(index, kVirtualMemoryManagementSupported) != 0;
}

// Throws the reason if the card should stay as it is.
void open(Card& card) {
    Device* device = card.decorated;
    DeviceProperties properties{};
    card.stock.properties(device, &properties);
    int index = -1;
    if (std::sscanf(properties.name, "CUDA%4d", &index) != 1 ||
        (properties.id != nullptr && std::strstr(properties.id, "-v") != nullptr)) {
        throw std::runtime_error("it is not a whole card");
    }
    if (!has_virtual_memory(device->registry, index)) throw std::runtime_error("it has no virtual memory management");
    Backend* trial = card.stock.start(device, nullptr);
    const bool has_stream = trial != nullptr && find_stream(trial) != nullptr;
    if (trial != nullptr) trial->free(trial);
    if (!has_stream) throw std::runtime_error("its back end is not laid out as that of ggml 1.0 is");

    // llama.cpp's own kernels depend on the batch too.
    card.device.emplace(fmt::format("cuda:{}", index), moeblas_device_options{.batch_dependent = 1});
    card.may_capture =
        has_feature(device->registry, "USE_GRAPHS") && std::getenv("GGML_CUDA_DISABLE_GRAPHS") == nullptr;
    card.own_type = make_buffer_type(card);
    card.extra_types[0] = reinterpret_cast<BufferType*>(&card.own_type);
    card.is_open = true;
}

BufferType** extra_types(Device* device) {
    Card* card = find_card(device);
    if (card == nullptr) return nullptr;
    std::call_once(card->opening, [&] {
        try {
            open(*card);
        } catch (const std::exception& error) {
            report(fmt::format("{} stays with llama.cpp: {}", device->name(device), error.what()));
        }
    });
    return card->extra_types.data();
}

void* find_registry_function(Registry* registry, const char* name) {
    return std::strcmp(name, kExtraTypesName) == 0 ? reinterpret_cast<void*>(extra_types)
                                                   : decoration->stock_find_function(registry, name);
}

// llama.cpp asks where to put a weight by showing it in an empty buffer of each type in turn, ggml's own first. When it
// only estimates memory, its buffers are empty too, but they are marked as weights.
bool is_offered_to_stock(const Card& card, const Tensor& stack) {
    const BufferFields& buffer = host().fields(stack.buffer);
    return buffer.type == card.stock_type() && buffer.bytes == 0 && buffer.usage == Usage::kAny;
}

bool card_supports_node(Device* device, const Tensor* node) {
    Card& card = *find_card(device);
    if (card.is_open && feeds_cards && reads_host_memory(*node)) {
        if (is_product(*node) && !is_dense(*node)) card.census.note(*node, false);
        return is_idle(*node) || would_cache(*node);
    }
    if (card.is_open && is_product(*node) && is_worth_packing(*node->source[0])) {
        if (is_offered_to_stock(card, *node->source[0])) return false;
        if (card_of(*node->source[0]) == &card) {
            card.census.note(*node, true);
            return true;
        }
    }
    return card.stock.supports_node(device, node);
}

bool card_supports_buffer_type(Device* device, BufferType* type) {
    const Card& card = *find_card(device);
    if (card.is_open && feeds_cards && type == own_buffer_type()) return true;
    return type == reinterpret_cast<const BufferType*>(&card.own_type) || card.stock.supports_buffer_type(device, type);
}

Backend* start_on_card(Device* device, const char* parameters) {
    Card& card = *find_card(device);
    Backend* backend = card.stock.start(device, parameters);
    // If there is none to be found, the card has not been opened, and never will be.
    moeblas_stream stream = backend != nullptr ? find_stream(backend) : nullptr;
    if (stream == nullptr) return backend;
    card.census.restart();
    const std::scoped_lock lock(decoration->mutex);
    decoration->sessions[backend] = std::make_unique<Session>(card, backend, stream);
    backend->optimize = [](Backend* self, Graph* graph, Optimization* optimization) {
        or_abort([&] { session_of(self).optimize(*graph, optimization); });
    };
    backend->compute = [](Backend* self, Graph* graph) {
        return or_failure([&] { return session_of(self).compute(*graph); });
    };
    backend->free = [](Backend* self) {
        std::unique_lock ending(decoration->mutex);
        auto entry = decoration->sessions.extract(self);
        ending.unlock();
        Session::end(std::move(entry.mapped()));
    };
    return backend;
}

bool are_all_hoppers(Registry* registry) {
    constexpr int kComputeCapabilityMajor = 75;
    for (size_t index = 0; index < registry->device_count(registry); ++index) {
        if (attribute_of(static_cast<int>(index), kComputeCapabilityMajor) != 9) return false;
    }
    return true;
}

// Null if the plug-in can go ahead.
const char* obstacle(Registry* registry) {
    if (registry == nullptr) return "this program has no CUDA back end";
    if (host().api_version != Api3::kVersion) return "on CUDA, the plug-in needs ggml 1.0";
    if (!host().uses_cuda && !are_all_hoppers(registry)) {
        return "the plug-in's speed is known only on Hopper; MOEBLAS_GGML_CUDA=1 tries it";
    }
    // Its streams are planned for a whole graph, and the plug-in hands over pieces.
    const char* concurrent = std::getenv("GGML_CUDA_GRAPH_OPT");
    return concurrent != nullptr && std::atoi(concurrent) == 1 ? "GGML_CUDA_GRAPH_OPT is set" : nullptr;
}

}  // namespace

void decorate_devices() {
    auto* registry = call<Registry*>("ggml_backend_reg_by_name", "CUDA");
    if (!host().uses_cuda.value_or(registry != nullptr && registry->device_count(registry) > 0)) return;
    if (const char* reason = obstacle(registry))
        return report(fmt::format("the cards stay with llama.cpp: {}", reason));

    decoration = new Decoration{registry->find_function};
    for (size_t index = 0; index < registry->device_count(registry); ++index) {
        Device* device = registry->device(registry, index);
        // An integrated GPU reads host buffers too, which the plug-in does not expect.
        if (device->kind(device) != DeviceKind::kGpu) continue;
        decoration->cards.emplace_back(device);
        device->start = start_on_card;
        device->supports_node = card_supports_node;
        device->supports_buffer_type = card_supports_buffer_type;
    }
    registry->find_function = find_registry_function;
    feeds_cards =
        !decoration->cards.empty() && host().mode == Mode::kAuto && !host().saves_addresses && !has_own_expert_cache();
}

bool would_cache(const Tensor& node) {
    const std::string_view operation = host().op_name(&node);
    // llama.cpp offers the experts' scales as if they were experts too, of one row in all. It offers no adapter's
    // floats, and puts them beside the experts.
    const auto belongs = [](const Tensor& stack) {
        return is_worth_packing(stack) || rows_in(stack) == 1 || stack.data != nullptr;
    };
    const bool is_step =
        is_product(node) ? !is_dense(node) && belongs(*node.source[0]) : operation == "ADD_ID" || operation == "REPEAT";
    return is_step && std::ranges::any_of(decoration->cards, [](const Card& card) { return card.is_open.load(); });
}

}  // namespace moeblas::ggml::cuda
