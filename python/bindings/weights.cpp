#include "weights.hpp"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "moeblas/quantize.h"

namespace moeblas::python {
namespace {

int64_t row_bytes(const moeblas_tensor& tensor) {
    return moeblas::row_bytes(describe_type(tensor.type), tensor.columns);
}

// A matrix or a stack of them, whose rows hold `columns` values of `type`.
moeblas_tensor described(const Array& array, const Element& element, moeblas_type type, int64_t columns,
                         const char* name) {
    array.expect_on("cpu");
    const Shape& shape = array.shape();
    if ((shape.size() != 2 && shape.size() != 3) || count(shape) == 0) {
        wrong_value("{} must have shape (rows, columns) or (experts, rows, columns), none of them 0, but has {}", name,
                    nb::repr(as_tuple(shape)).c_str());
    }
    const bool stacked = shape.size() == 3;
    return sized(moeblas_tensor{.type = type,
                                .experts = stacked ? shape[0] : 1,
                                .rows = shape[stacked ? 1 : 0],
                                .columns = columns,
                                .data = array.data(),
                                .row_stride = array.stride(stacked ? 1 : 0) * element.bytes(),
                                .expert_stride = stacked ? array.stride(0) * element.bytes() : 0});
}

moeblas_tensor described_floats(const Array& values) {
    const Element& element = values.float_element();
    return described(values, element, element.type, values.columns(), "the values");
}

nb::tuple view_floats(nb::handle object) {
    auto values = std::make_unique<Array>(object, "the values", Use::kFreeze);
    const moeblas_tensor tensor = described_floats(*values);
    const size_t rank = values->shape().size();
    const nb::capsule owner(values.release(), [](void* held) noexcept { delete static_cast<Array*>(held); });
    return nb::make_tuple(quantized_view(tensor, owner), rank);
}

// A new host array of `like`'s kind, which `fill` writes without the GIL.
template <class Fill>
nb::object converted(const OpenDevice& host, const Array& like, int64_t columns, const Element& element, Fill fill) {
    Call call(host, like);
    const Shape shape = with_axis(like.leading(like.columns()), columns);
    const Result result = call.result(nb::none(), shape, element);
    call.run(0, [&](moeblas_buffer /*workspace*/, moeblas_stream /*stream*/) { fill(result.view.data, count(shape)); });
    return call.finish(result);
}

nb::object quantize(const OpenDevice& host, nb::handle object, const std::string& type_name) {
    const Array values(object, "the values", Use::kFreeze);
    const moeblas_tensor from = described_floats(values);
    const moeblas_type_info type = find_type(type_name);
    return converted(host, values, moeblas::row_bytes(type, from.columns), kUint8,
                     [&](void* to, int64_t bytes) { check(moeblas_quantize(&from, type.type, nullptr, to, bytes)); });
}

nb::object dequantize(const OpenDevice& host, nb::handle quantized) {
    HostTensors tensors;
    const moeblas_tensor& from = *tensors.add(quantized, "the weights");
    return converted(
        host, Array(quantized.attr("blocks"), "blocks"), from.columns, kFloat32,
        [&](void* to, int64_t values) { check(moeblas_reference_dequantize(&from, static_cast<float*>(to), values)); });
}

PackedWeights pack(const DeviceRef& device, nb::handle quantized) {
    HostTensors tensors;
    const moeblas_tensor& tensor = *tensors.add(quantized, "the weights");
    std::shared_ptr<const Weights> weights;
    without_gil([&] { weights = std::make_shared<const Weights>(device->device, tensor); });
    return {device, {weights, weights->get()}, tensor};
}

void unpack(const PackedWeights& weights, nb::handle object) {
    const Array to(object, "the blocks", Use::kWrite);
    const Shape shape{weights.tensor.experts, weights.tensor.rows, row_bytes(weights.tensor)};
    void* data = const_cast<void*>(to.dense(kUint8, shape));
    without_gil([&] { check(moeblas_weights_unpack(weights.handle.get(), data, count(shape))); });
}

void expand(const PackedWeights& weights, int64_t first, nb::handle out) {
    const Array to(out, "out", Use::kWrite);
    const int64_t experts = to.shape().empty() ? 0 : to.shape()[0];
    Call call(*weights.device, to);
    const Result result = call.result(out, {experts, weights.tensor.rows, weights.tensor.columns}, kFloat32);
    call.run(0, [&](moeblas_buffer /*workspace*/, moeblas_stream stream) {
        check(moeblas_weights_expand(weights.handle.get(), first, experts, result.view, stream));
    });
}

}  // namespace

const moeblas_tensor* HostTensors::add(nb::handle quantized, const char* name) {
    if (quantized.is_none()) return nullptr;
    const moeblas_type_info type = find_type(nb::cast<std::string>(quantized.attr("type")));
    const auto columns = nb::cast<int32_t>(quantized.attr("columns"));
    const Array& blocks = arrays_.emplace_back(quantized.attr("blocks"), name);
    const moeblas_tensor tensor = described(blocks, blocks.element({&kUint8}), type.type, columns, name);
    blocks.leading(row_bytes(tensor));
    return &tensors_.emplace_back(tensor);
}

const void* HostTensors::add_dense(nb::handle array, const char* name, const Element& element, const Shape& shape) {
    return array.is_none() ? nullptr : arrays_.emplace_back(array, name).dense(element, shape);
}

nb::tuple quantized_view(const moeblas_tensor& tensor, nb::handle owner) {
    const int64_t bytes = row_bytes(tensor);
    const int64_t row_stride = tensor.row_stride != 0 ? tensor.row_stride : bytes;
    const int64_t expert_stride = tensor.expert_stride != 0 ? tensor.expert_stride : tensor.rows * row_stride;
    const nb::object blocks =
        numpy_view(tensor.data, kUint8, {std::max<int64_t>(tensor.experts, 1), tensor.rows, bytes}, owner,
                   {expert_stride, row_stride, 1});
    return nb::make_tuple(describe_type(tensor.type).name, blocks, tensor.columns);
}

void bind_weights(nb::module_& module) {
    module.def("view_floats", view_floats, nb::arg().none());
    module.def("quantize", quantize, nb::arg(), nb::arg().none(), nb::arg());
    module.def("dequantize", dequantize);
    nb::class_<PackedWeights>(module, "Weights")
        .def_static("pack", pack)
        .def("describe",
             [](const PackedWeights& self) {
                 return nb::make_tuple(describe_type(self.tensor.type).name, moeblas_weights_bytes(self.handle.get()));
             })
        .def("unpack", unpack)
        .def("expand", expand, nb::arg(), nb::arg().none());
}

}  // namespace moeblas::python
