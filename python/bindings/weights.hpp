// Weights in host memory and on a device, and the parts of the module.
#pragma once

#include <deque>

#include "call.hpp"

namespace moeblas::python {

// Describes moeblas.Quantized objects, and keeps their memory alive.
class HostTensors {
public:
    // Null for None.
    const moeblas_tensor* add(nb::handle quantized, const char* name);
    const void* add_dense(nb::handle array, const char* name, const Element& element, const Shape& shape);

private:
    std::deque<Array> arrays_;
    std::deque<moeblas_tensor> tensors_;
};

struct PackedWeights {
    DeviceRef device;
    std::shared_ptr<const moeblas_weights> handle;  // may share a layer's ownership
    moeblas_tensor tensor;                          // only its type and sizes still hold
    std::shared_ptr<HostWorkspaces> workspaces = HostWorkspaces::shared();
};

// The arguments of moeblas.Quantized, for memory that `owner` keeps alive.
nb::tuple quantized_view(const moeblas_tensor& tensor, nb::handle owner);

// From Routing._fields of _recipe.py.
moeblas_route_desc route_desc(nb::handle routing, int32_t experts);

void bind_weights(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_layers(nb::module_& module);

}  // namespace moeblas::python
