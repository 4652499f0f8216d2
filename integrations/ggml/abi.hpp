// The binary layout of what a ggml back end exchanges with its host, for ggml 0.10 to 0.25 and 1.0. ggml does not
// install the headers that declare most of this. Slots that the plug-in leaves empty are plain pointers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace moeblas::ggml {

// ggml 0 has version 2 of the back-end interface, and ggml 1.0 has version 3. They differ in buffers alone.
inline constexpr int kOldestMinorVersion = 10, kNewestMinorVersion = 25;

struct Backend;
struct Buffer;
struct BufferType;
struct Device;
struct Registry;

enum class Status : int { kFailed = -1, kSuccess = 0 };
enum class DeviceKind : int { kCpu, kGpu, kIntegratedGpu, kAccelerator };
enum class Usage : int { kAny, kWeights, kCompute };
enum TensorFlags : int32_t { kIsOutput = 2, kIsComputed = 16 };
// Among a product's parameters: how far its input may be rounded. Lower is finer, and 0 is no request.
inline constexpr int kInputPrecisionParameter = 3, kInt8Precision = 30;

struct Tensor {
    int32_t type;  // a GGUF number, as moeblas_type is
    Buffer* buffer;
    std::array<int64_t, 4> extent;  // the fastest axis first
    std::array<size_t, 4> stride;   // in bytes
    int32_t op;                     // numbered differently from version to version
    std::array<int32_t, 16> parameters;
    int32_t flags;
    std::array<Tensor*, 10> source;
    Tensor* viewed;
    size_t view_offset;
    void* data;
    std::array<char, 64> name;
    std::array<void*, 2> extra_and_padding;
};

struct Graph {
    int capacity, node_count, leaf_count;
    Tensor** nodes;
    std::array<void*, 3> gradients_and_leaves;
    // A hash table of the whole graph's tensors, even where this is a part of it.
    int32_t* use_counts;
    size_t slots;
    uint32_t* slot_is_used;
    Tensor** keys;
    int order;
    uint64_t identity;
};

// ggml looks nodes up in the table, and so it needs a slot.
inline Graph graph_of_one(Tensor** node) {
    static uint32_t unused = 0;
    return {.node_count = 1, .nodes = node, .slots = 1, .slot_is_used = &unused};
}

struct BufferCalls {
    void (*free)(Buffer*);
    void* (*base)(Buffer*);
    Status (*place)(Buffer*, Tensor*);
    void (*fill)(Buffer*, Tensor*, uint8_t value, size_t offset, size_t bytes);
    void (*write)(Buffer*, Tensor*, const void* from, size_t offset, size_t bytes);
    void (*read)(Buffer*, const Tensor*, void* to, size_t offset, size_t bytes);
    std::array<void*, 3> other_copies;
    void (*clear)(Buffer*, uint8_t value);
    void* reset;
};

struct BufferFields {
    BufferType* type;
    void* context;
    size_t bytes;
    Usage usage;
};

struct Api2 {
    static constexpr int kVersion = 2;
    struct TypeTable {
        const char* (*name)(BufferType*);
        Buffer* (*allocate)(BufferType*, size_t bytes);
        size_t (*alignment)(BufferType*);
        std::array<void*, 3> limits_and_is_host;
        Device* device;
        void* context;
    };
    // Passed by value. A buffer is one of these, and then its fields.
    struct BufferTable {
        BufferCalls calls;
    };
};

struct Api3 {
    static constexpr int kVersion = 3;
    struct TypeTable {
        const char* (*name)(BufferType*);
        Buffer* (*allocate)(BufferType*, size_t bytes);
        void* allocate_many;
        size_t (*alignment)(BufferType*);
        void* most_bytes;
        size_t (*tensor_bytes)(BufferType*, const Tensor*);
        std::array<void*, 2> many_bytes_and_is_host;
        Device* device;
        void* context;
    };
    struct BufferTable {
        BufferCalls calls;
        std::array<void*, 3> batched_copies;
    };
};

// From ggml 1.0 on.
struct Optimization {
    void (*keep_until)(void* data, const Tensor* tensor, const Tensor* node);
    void* data;
};

struct Backend {
    const std::array<uint8_t, 16>* guid;
    const char* (*name)(Backend*);
    void (*free)(Backend*);
    std::array<void*, 5> async_copies;
    void (*wait)(Backend*);
    std::array<void*, 4> plans;
    Status (*compute)(Backend*, Graph*);
    std::array<void*, 2> events;
    void (*optimize)(Backend*, Graph*, Optimization*);
    Device* device;
    void* context;
};

struct DeviceProperties {
    const char *name, *description;
    size_t free_bytes, total_bytes;
    DeviceKind kind;
    const char* id;
    bool async, host_buffer, buffer_from_host_pointer, events;
    bool loads_from_mappings;  // from 0.20 on; padding before
};

struct Device {
    const char* (*name)(Device*);
    const char* (*description)(Device*);
    void (*memory)(Device*, size_t* free_bytes, size_t* total_bytes);
    DeviceKind (*kind)(Device*);
    void (*properties)(Device*, DeviceProperties*);
    Backend* (*start)(Device*, const char* parameters);
    BufferType* (*buffer_type)(Device*);
    std::array<void*, 2> host_buffers;
    bool (*supports_node)(Device*, const Tensor*);
    bool (*supports_buffer_type)(Device*, BufferType*);
    std::array<void*, 4> offload_and_events;
    Registry* registry;
    void* context;
};

struct Registry {
    int api_version;
    const char* (*name)(Registry*);
    size_t (*device_count)(Registry*);
    Device* (*device)(Registry*, size_t index);
    void* (*find_function)(Registry*, const char* name);
    void* context;
};

using SetThreads = void (*)(Backend*, int count);
inline constexpr const char* kSetThreadsName = "ggml_backend_set_n_threads";

// Both of these functions return a list that ends with null.
struct Feature {
    const char *name, *value;
};
inline constexpr const char* kFeaturesName = "ggml_backend_get_features";
inline constexpr const char* kExtraTypesName = "ggml_backend_dev_get_extra_bufts";

}  // namespace moeblas::ggml
