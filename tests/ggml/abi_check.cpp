// Compiles only if the plug-in's copies of ggml's structs and constants agree with the headers of one release.
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <type_traits>

#include "abi.hpp"

namespace moeblas::ggml {

using Api = std::conditional_t<GGML_BACKEND_API_VERSION == 2, Api2, Api3>;
static_assert(Api::kVersion == GGML_BACKEND_API_VERSION);

struct WholeBuffer {
    Api::BufferTable table;
    BufferFields fields;
};

// Within FIELD, `Ours` and `Theirs` are the pair of structs that the enclosing PAIR names.
#define PAIR(ours, theirs) \
    using Ours = ours;     \
    using Theirs = theirs; \
    static_assert(sizeof(Ours) == sizeof(Theirs))
#define FIELD(ours, theirs)                                           \
    static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                  sizeof(std::declval<Ours>().ours) == sizeof(std::declval<Theirs>().theirs))
#define SAME(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs))

namespace tensor {
PAIR(Tensor, ggml_tensor);
FIELD(type, type);
FIELD(buffer, buffer);
FIELD(extent, ne);
FIELD(stride, nb);
FIELD(op, op);
FIELD(parameters, op_params);
FIELD(flags, flags);
FIELD(source, src);
FIELD(viewed, view_src);
FIELD(view_offset, view_offs);
FIELD(data, data);
FIELD(name, name);
}  // namespace tensor

namespace graph {
PAIR(Graph, ggml_cgraph);
FIELD(capacity, size);
FIELD(node_count, n_nodes);
FIELD(leaf_count, n_leafs);
FIELD(nodes, nodes);
FIELD(use_counts, use_counts);
FIELD(slots, visited_hash_set.size);
FIELD(slot_is_used, visited_hash_set.used);
FIELD(keys, visited_hash_set.keys);
FIELD(order, order);
FIELD(identity, uid);
}  // namespace graph

namespace buffer_type {
PAIR(Api::TypeTable, ggml_backend_buffer_type);
FIELD(name, iface.get_name);
FIELD(allocate, iface.alloc_buffer);
FIELD(alignment, iface.get_alignment);
#if GGML_BACKEND_API_VERSION >= 3
FIELD(tensor_bytes, iface.get_alloc_size);
#endif
FIELD(device, device);
FIELD(context, context);
}  // namespace buffer_type

namespace buffer {
PAIR(WholeBuffer, ggml_backend_buffer);
FIELD(table, iface);
FIELD(table.calls.free, iface.free_buffer);
FIELD(table.calls.base, iface.get_base);
FIELD(table.calls.place, iface.init_tensor);
FIELD(table.calls.fill, iface.memset_tensor);
FIELD(table.calls.write, iface.set_tensor);
FIELD(table.calls.read, iface.get_tensor);
FIELD(table.calls.clear, iface.clear);
FIELD(table.calls.reset, iface.reset);
FIELD(fields.type, buft);
FIELD(fields.context, context);
FIELD(fields.bytes, size);
FIELD(fields.usage, usage);
}  // namespace buffer

namespace backend {
PAIR(Backend, ggml_backend);
FIELD(guid, guid);
FIELD(name, iface.get_name);
FIELD(free, iface.free);
FIELD(wait, iface.synchronize);
FIELD(compute, iface.graph_compute);
FIELD(optimize, iface.graph_optimize);
FIELD(device, device);
FIELD(context, context);
}  // namespace backend

#if GGML_BACKEND_API_VERSION >= 3
namespace optimization {
PAIR(Optimization, ggml_backend_graph_optimize_params);
FIELD(keep_until, add_alloc_dep);
FIELD(data, user_data);
}  // namespace optimization
#endif

namespace feature {
PAIR(Feature, ggml_backend_feature);
FIELD(name, name);
}  // namespace feature

namespace properties {
PAIR(DeviceProperties, ggml_backend_dev_props);
FIELD(name, name);
FIELD(description, description);
FIELD(free_bytes, memory_free);
FIELD(total_bytes, memory_total);
FIELD(kind, type);
FIELD(id, device_id);
FIELD(async, caps.async);
FIELD(host_buffer, caps.host_buffer);
FIELD(buffer_from_host_pointer, caps.buffer_from_host_ptr);
FIELD(events, caps.events);

template <class T>
constexpr bool mappings_agree() {
    if constexpr (requires(T theirs) { theirs.caps.mmap_support; }) {
        return offsetof(Ours, loads_from_mappings) == offsetof(T, caps.mmap_support);
    }
    return offsetof(Ours, loads_from_mappings) >= offsetof(T, caps) + sizeof(ggml_backend_dev_caps);
}
static_assert(mappings_agree<Theirs>());
}  // namespace properties

namespace device {
PAIR(Device, ggml_backend_device);
FIELD(name, iface.get_name);
FIELD(description, iface.get_description);
FIELD(memory, iface.get_memory);
FIELD(kind, iface.get_type);
FIELD(properties, iface.get_props);
FIELD(start, iface.init_backend);
FIELD(buffer_type, iface.get_buffer_type);
FIELD(supports_node, iface.supports_op);
FIELD(supports_buffer_type, iface.supports_buft);
FIELD(registry, reg);
FIELD(context, context);
}  // namespace device

namespace registry {
PAIR(Registry, ggml_backend_reg);
FIELD(api_version, api_version);
FIELD(name, iface.get_name);
FIELD(device_count, iface.get_device_count);
FIELD(device, iface.get_device);
FIELD(find_function, iface.get_proc_address);
FIELD(context, context);
}  // namespace registry

SAME(Status::kFailed, GGML_STATUS_FAILED);
SAME(Status::kSuccess, GGML_STATUS_SUCCESS);
SAME(DeviceKind::kCpu, GGML_BACKEND_DEVICE_TYPE_CPU);
SAME(DeviceKind::kGpu, GGML_BACKEND_DEVICE_TYPE_GPU);
SAME(DeviceKind::kIntegratedGpu, GGML_BACKEND_DEVICE_TYPE_IGPU);
SAME(DeviceKind::kAccelerator, GGML_BACKEND_DEVICE_TYPE_ACCEL);
SAME(Usage::kAny, GGML_BACKEND_BUFFER_USAGE_ANY);
SAME(Usage::kWeights, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
SAME(Usage::kCompute, GGML_BACKEND_BUFFER_USAGE_COMPUTE);
SAME(kIsOutput, GGML_TENSOR_FLAG_OUTPUT);
SAME(kIsComputed, GGML_TENSOR_FLAG_COMPUTE);
#if GGML_BACKEND_API_VERSION >= 3
SAME(kInt8Precision, GGML_PREC_Q8);
#endif

}  // namespace moeblas::ggml
