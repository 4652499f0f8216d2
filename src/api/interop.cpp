// The calls for an application that owns a CUDA device's memory and streams.
#include "backend/interop.hpp"

#include "api/plans.hpp"
#include "moeblas/interop.h"

using namespace moeblas::impl;

struct moeblas_graph {
    DeviceRef device;
    std::unique_ptr<Graph> captured;
};

namespace {

struct RouterOperation {
    using Call = RouterCall;
    static constexpr const char* kName = "router";
    Router router;
    int32_t top_k = router.top_k;
    int64_t hidden;

    explicit RouterOperation(const moeblas_router_desc& desc)
        : router(checked_router(read_struct(desc.routing, "routing"))), hidden(desc.hidden) {
        check_range(hidden, 1, kMaxWidth, "hidden");
        require(hidden % 8 == 0, "hidden must be a multiple of 8, but is {}", hidden);
    }

    auto compose(Device& backend) const {
        auto plan = backend.interop() != nullptr ? backend.interop()->plan_router(router, hidden) : nullptr;
        if (!plan) fail(MOEBLAS_UNSUPPORTED, "this is for CUDA only, but the device is {}", backend.info().name);
        return plan;
    }

    Call call(const OpenDevice& device, const moeblas_router_args& args) const {
        const AddressSpace memory = device.memory;
        const auto row = [&](const moeblas_view& view, const char* name) {
            return memory.optional_view(view, Holds::kF32, 1, router.experts, name);
        };
        const Operand x = memory.view(args.x, Holds::kAnyFloat, args.tokens, hidden, "x");
        const Operand matrix = memory.view(args.matrix, Holds::kAnyFloat, router.experts, hidden, "matrix");
        require(matrix.element != Element::kF16, "matrix must be f32 or bf16, but is f16");
        require(matrix.start % 16 == 0 && matrix.stride * element_bytes(matrix.element) % 16 == 0,
                "matrix must have rows that are aligned to 16 bytes");
        const Operand ids = memory.view(args.ids, Holds::kI32, args.tokens, top_k, "ids");
        const Operand weights = memory.view(args.weights, Holds::kF32, args.tokens, top_k, "weights");
        check_apart(ids, {x, matrix, weights});
        check_apart(weights, {x, matrix});
        return {args.tokens,
                x,
                matrix,
                row(args.bias, "bias"),
                row(args.selection_bias, "selection_bias"),
                row(args.expert_scale, "expert_scale"),
                ids,
                weights};
    }
};

}  // namespace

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

moeblas_status moeblas_plan_router(moeblas_device* device, const moeblas_router_desc* desc, moeblas_plan** plan) {
    return make_plan<RouterOperation>(__func__, device, desc, plan);
}

moeblas_status moeblas_router(const moeblas_plan* plan, const moeblas_router_args* args, moeblas_buffer workspace,
                              moeblas_stream stream) {
    return run_plan<RouterOperation>(__func__, plan, args, workspace, stream);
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
