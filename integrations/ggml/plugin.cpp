// The two functions that ggml looks for, and the tables behind them. To ggml the plug-in is an accelerator: such a
// device is offered each weight that would otherwise stay on the CPU.
#include <fmt/format.h>

#include <cstring>
#include <mutex>

#include "census.hpp"
#include "cpu_site.hpp"
#include "cuda/decorator.hpp"
#include "host.hpp"
#include "runner.hpp"

namespace moeblas::ggml {
namespace {

constexpr const char* kName = "MOEBLAS";

Census census;

struct CpuSession {
    Backend backend;
    CpuSite site;
    Runner runner{site};
    bool announced = false;

    static CpuSession& of(Backend* backend) { return *static_cast<CpuSession*>(backend->context); }
};

Status compute(Backend* backend, Graph* graph) {
    return or_failure([&] {
        CpuSession& session = CpuSession::of(backend);
        if (!std::exchange(session.announced, true)) census.announce(cpu().info().kernels);
        session.runner.run(*graph);
        return Status::kSuccess;
    });
}

extern Device device;

// The scheduler keeps activations in the buffer type of a back end's device. Through this twin that is the host's own,
// so nothing is copied between the host's steps and ours.
Device* device_for_activations() {
    static Device twin = [] {
        Device copy = device;
        copy.buffer_type = [](Device*) { return host().cpu_buffer_type(); };
        return copy;
    }();
    return &twin;
}

Backend* start(Device* /*device*/, const char* /*parameters*/) {
    static constexpr std::array<uint8_t, 16> kGuid = {'m',  'o',  'e',  'b',  'l',  'a',  's',  0x91,
                                                      0x3c, 0x7e, 0xd2, 0x05, 0xb8, 0x4a, 0x6f, 0xe1};
    static std::once_flag explained;
    if (stays_in_host_buffers() && shares_with_gpu()) {
        std::call_once(explained, report,
                       fmt::format("a GPU is present, so the plug-in takes only batches of {} to {} tokens; "
                                   "with MOEBLAS_GGML_MODE=packed it takes all",
                                   kLeastSharedBatch, host().gpu_batch - 1));
    } else if (stays_in_host_buffers()) {
        std::call_once(
            explained, report,
            fmt::format("the address space is limited, so the plug-in takes only batches of {} tokens or more; "
                        "with MOEBLAS_GGML_MODE=packed it takes all",
                        kLeastSharedBatch));
    }
    census.restart();
    auto* session = new CpuSession;
    session->backend = {.guid = &kGuid,
                        .name = [](Backend*) { return kName; },
                        .free = [](Backend* backend) { delete &CpuSession::of(backend); },
                        .compute = compute,
                        .device = device_for_activations(),
                        .context = session};
    return &session->backend;
}

bool supports_node(Device* /*device*/, const Tensor* node) {
    if (feeds_cards) {
        // llama.cpp asks where to put a weight by showing it in an empty buffer.
        const auto is_offered = [](const Tensor& source) { return is_in_own_buffer(source) && source.data == nullptr; };
        if (has_source(*node, is_offered)) return cuda::would_cache(*node);
    }
    if (is_product(*node) && takes_on_cpu(*node)) census.note(*node, is_packed(*node->source[0]));
    return claims(*node);
}

void describe(Device* self, DeviceProperties* properties) {
    *properties = {.name = kName,
                   .description = self->description(self),
                   .kind = DeviceKind::kAccelerator,
                   .loads_from_mappings = true};
}

void* find_function(Registry* /*registry*/, const char* name) {
    const SetThreads set_threads = [](Backend* backend, int count) {
        host_threads = std::max(count, 0);
        CpuSession::of(backend).site.set_threads(count);
    };
    return std::strcmp(name, kSetThreadsName) == 0 ? reinterpret_cast<void*>(set_threads) : nullptr;
}

extern Registry registry;

Device device{
    .name = [](Device*) { return kName; },
    .description = [](Device*) { return "moeblas kernels on the CPU"; },
    .memory = [](Device*, size_t* free_bytes, size_t* total_bytes) { *free_bytes = *total_bytes = 0; },
    .kind = [](Device*) { return DeviceKind::kAccelerator; },
    .properties = describe,
    .start = start,
    .buffer_type = [](Device*) { return stays_in_host_buffers() ? host().cpu_buffer_type() : own_buffer_type(); },
    .supports_node = supports_node,
    .supports_buffer_type = [](Device*,
                               BufferType* type) { return type == own_buffer_type() || host().is_host_memory(type); },
    .registry = &registry,
};

Registry registry{
    .name = [](Registry*) { return kName; },
    .device_count = [](Registry*) -> size_t { return 1; },
    .device = [](Registry*, size_t) { return &device; },
    .find_function = find_function,
};

bool is_usable() {
    static const bool usable = [] {
        try {
            registry.api_version = host().api_version;
            cpu();
            make_own_buffer_type(&device);
            cuda::decorate_devices();
            confirm_loading();
            return true;
        } catch (const std::exception& error) {
            report(fmt::format("the plug-in steps aside: {}", error.what()));
            return false;
        }
    }();
    return usable;
}

}  // namespace
}  // namespace moeblas::ggml

// At 0, ggml carries on without this back end.
MOEBLAS_API int ggml_backend_score() { return moeblas::ggml::is_usable() ? 1 : 0; }

MOEBLAS_API void* ggml_backend_init() { return moeblas::ggml::is_usable() ? &moeblas::ggml::registry : nullptr; }
