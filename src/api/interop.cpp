// The calls for an application that owns a CUDA device's memory and streams.
#include "backend/interop.hpp"

#include "api/checks.hpp"
#include "api/guard.hpp"
#include "api/handles.hpp"
#include "moeblas/interop.h"

using namespace moeblas::impl;

struct moeblas_graph {
    DeviceRef device;
    std::unique_ptr<Graph> captured;
};

Interop& moeblas::impl::interop_of(const OpenDevice& device) {
    Interop* interop = device.backend->interop();
    if (interop == nullptr) fail(MOEBLAS_UNSUPPORTED, "this is for CUDA only, but the device is {}", device.info.name);
    return *interop;
}

moeblas_status moeblas_weights_size(moeblas_device* device, const moeblas_tensor* tensor, int64_t* bytes) {
    return guard(__func__, [&] {
        deref(bytes, "bytes") = 0;
        const OpenDevice& open = *checked_device(device);
        moeblas_tensor shape_alone = read_struct(tensor, "tensor");
        shape_alone.struct_size = sizeof(shape_alone);
        shape_alone.data = &shape_alone;
        const StoredTensor stored = checked_tensor(&shape_alone, "tensor");
        *bytes = interop_of(open).packed_bytes(stored.layout, stored.shape);
    });
}

moeblas_status moeblas_weights_create_in(moeblas_device* device, const moeblas_tensor* tensor, moeblas_buffer memory,
                                         moeblas_weights** weights) {
    return guard(__func__, [&] {
        deref(weights, "weights") = nullptr;
        const DeviceRef& open = checked_device(device);
        const StoredTensor stored = checked_tensor(tensor, "tensor");
        Interop& interop = interop_of(*open);
        const int64_t bytes = interop.packed_bytes(stored.layout, stored.shape);
        const Operand place = open->memory.array(memory, bytes, 1, "memory");
        require(place.start % MOEBLAS_WEIGHTS_ALIGNMENT == 0, "memory must start at a multiple of {} bytes",
                int{MOEBLAS_WEIGHTS_ALIGNMENT});
        *weights = new moeblas_weights{open, stored.format, stored.shape, interop.pack_into(stored, place.address)};
    });
}

moeblas_status moeblas_graph_capture(moeblas_device* device, moeblas_work work, void* data, moeblas_stream stream,
                                     moeblas_graph** graph) {
    return guard(__func__, [&] {
        deref(graph, "graph") = nullptr;
        const DeviceRef& open = checked_device(device);
        Interop& interop = interop_of(*open);
        require(stream != nullptr, "stream must not be NULL: CUDA cannot capture its default stream");
        *graph = new moeblas_graph{open, interop.capture(stream, checked_work(work, data))};
    });
}

moeblas_status moeblas_graph_launch(const moeblas_graph* graph, moeblas_stream stream) {
    return guard(__func__, [&] { deref(graph, "graph").captured->launch(stream); });
}

void moeblas_graph_destroy(moeblas_graph* graph) { delete graph; }
