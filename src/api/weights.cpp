// The calls on types and weights.
#include "api/checks.hpp"
#include "api/guard.hpp"
#include "api/handles.hpp"
#include "formats/quantize.hpp"
#include "moeblas/quantize.h"

namespace moeblas::impl {
namespace {

void write_info(const Format& format, moeblas_type_info* info) {
    write_struct(info,
                 {0, format.type, format.name, format.block_values, format.block_bytes, format.columns_multiple()},
                 "info");
}

}  // namespace

std::unique_ptr<Weights> pack_weights(const OpenDevice& device, const StoredTensor& tensor,
                                      const moeblas_weights_options* options) {
    const moeblas_weights_options given = read_optional_struct(options, "options");
    PackOptions packing{.borrow = given.borrow != 0};
    if (given.expert_nodes != nullptr)
        packing.expert_nodes = {given.expert_nodes, static_cast<size_t>(tensor.shape.experts)};
    if (!device.is_host() && (packing.borrow || !packing.expert_nodes.empty())) {
        fail(MOEBLAS_UNSUPPORTED, "{} is for the CPU only, but the device is {}",
             packing.borrow ? "borrow" : "expert_nodes", device.info.name);
    }
    for (const int32_t node : packing.expert_nodes)
        require(node >= -1, "expert_nodes must hold -1 or more, but holds {}", node);
    return device.backend->pack(tensor, packing);
}

}  // namespace moeblas::impl

using namespace moeblas::impl;

int32_t moeblas_type_count() { return static_cast<int32_t>(formats().size()); }

moeblas_status moeblas_type_at(int32_t index, moeblas_type_info* info) {
    return guard(__func__, [&] {
        check_range(index, 0, moeblas_type_count() - 1, "index");
        write_info(formats()[index], info);
    });
}

moeblas_status moeblas_type_describe(moeblas_type type, moeblas_type_info* info) {
    return guard(__func__, [&] { write_info(checked_format(type, "type"), info); });
}

moeblas_status moeblas_type_find(const char* name, moeblas_type_info* info) {
    return guard(__func__, [&] {
        const std::string_view text = &deref(name, "name");
        const Format* format = find_format(text);
        if (format == nullptr)
            fail(MOEBLAS_UNSUPPORTED, "name must be a weight type ({}), but is {:?}", format_names(), text);
        write_info(*format, info);
    });
}

moeblas_status moeblas_weights_create(moeblas_device* device, const moeblas_tensor* tensor,
                                      const moeblas_weights_options* options, moeblas_weights** weights) {
    return guard(__func__, [&] {
        deref(weights, "weights") = nullptr;
        const DeviceRef& open = checked_device(device);
        const StoredTensor stored = checked_tensor(tensor, "tensor");
        *weights = new moeblas_weights{open, stored.format, stored.shape, pack_weights(*open, stored, options)};
    });
}

void moeblas_weights_destroy(moeblas_weights* weights) { delete weights; }

int64_t moeblas_weights_bytes(const moeblas_weights* weights) {
    return weights != nullptr ? weights->packed->bytes() : 0;
}

moeblas_status moeblas_weights_unpack(const moeblas_weights* weights, void* to, int64_t bytes) {
    return guard(__func__, [&] {
        const Format& format = *deref(weights, "weights").format;
        const Shape& shape = weights->shape;
        const int64_t row_bytes = format.row_bytes(shape.columns);
        const int64_t size = shape.experts * shape.rows * row_bytes;
        require(bytes == size, "bytes must be the tensor's {}, but is {}", size, bytes);
        require(to != nullptr, "to must not be NULL");
        weights->packed->unpack(
            {format.layout, format.codec, shape, static_cast<std::byte*>(to), row_bytes, shape.rows * row_bytes});
    });
}

moeblas_status moeblas_weights_expand(const moeblas_weights* weights, int64_t first, int64_t count, moeblas_view to,
                                      moeblas_stream stream) {
    return guard(__func__, [&] {
        const Shape& shape = deref(weights, "weights").shape;
        check_range(first, 0, shape.experts, "first");
        check_range(count, 0, shape.experts - first, "count");
        const Operand values =
            weights->device->memory.view(to, Holds::kAnyFloat, count * shape.rows, shape.columns, "to");
        CheckedStream checked(*weights->device, stream);
        if (count > 0) weights->packed->dequantize(first, count, values, checked.get());
    });
}

moeblas_status moeblas_quantize(const moeblas_tensor* from, moeblas_type type, const moeblas_quantize_options* options,
                                void* to, int64_t bytes) {
    return guard(__func__, [&] {
        const StoredTensor floats = checked_tensor(from, "from");
        const Shape& shape = floats.shape;
        require(floats.layout.is_float(), "from.type must be f32, f16 or bf16, but is {}", floats.format->name);
        const Format& format = checked_format(quantized_format(type).type, shape.columns, "type");
        const int64_t threads = read_optional_struct(options, "options").threads;
        check_range(threads, 0, kMaxThreads, "options.threads");
        const int64_t size = shape.experts * shape.rows * format.row_bytes(shape.columns);
        require(bytes == size, "bytes must be the result's {}, but is {}", size, bytes);
        require(to != nullptr, "to must not be NULL");
        quantize(floats, format, static_cast<int>(threads), static_cast<std::byte*>(to));
    });
}
