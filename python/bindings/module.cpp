// moeblas._core: the C interface on Python's arrays. It is private, and the package around it gives the names.
#include <nanobind/stl/string.h>

#include <cstring>

#include "weights.hpp"

namespace moeblas::python {
namespace {

PyObject* exception_for(moeblas_status status) {
    switch (status) {
        case MOEBLAS_INVALID_ARGUMENT:
        case MOEBLAS_UNSUPPORTED:
            return PyExc_ValueError;
        case MOEBLAS_OUT_OF_MEMORY:
            return PyExc_MemoryError;
        case MOEBLAS_BAD_FILE:
            return PyExc_OSError;
        default:
            return PyExc_RuntimeError;
    }
}

// Messages may quote a file's bytes.
nb::object decoded(const char* text) {
    return nb::steal(PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "backslashreplace"));
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
    try {
        std::rethrow_exception(thrown);
    } catch (const Error& error) {
        PyErr_SetObject(exception_for(error.status()), decoded(error.what()).ptr());
    }
}

void bind_core(nb::module_& module) {
    module.def("version", moeblas_version);
    module.def("types", [] {
        nb::list all;
        for (const moeblas_type_info& info : weight_types())
            all.append(nb::make_tuple(info.name, info.block_values, info.block_bytes, info.columns_multiple));
        return all;
    });
    module.def("devices", [] {
        nb::list all;
        for (const moeblas_device_info& info : devices())
            all.append(nb::make_tuple(info.name, decoded(info.description), info.kernels, info.memory_bytes));
        return all;
    });
    module.def("unusable_devices", [] {
        nb::dict reasons;
        for (const moeblas_unusable_device_info& info : unusable_devices()) reasons[info.name] = decoded(info.reason);
        return reasons;
    });
    module.def(
        "device_of", [](nb::handle array, const char* name) { return Array(array, name).device(); }, nb::arg().none(),
        nb::arg());
    nb::class_<OpenDevice>(module, "Device")
        .def(nb::init<const std::string&, int32_t, const std::string&>())
        .def_ro("name", &OpenDevice::name);
}

}  // namespace
}  // namespace moeblas::python

NB_MODULE(_core, module) {
    using namespace moeblas::python;
    // Devices stay open until the process ends.
    nb::set_leak_warnings(false);
    nb::register_exception_translator(translate);
    bind_core(module);
    bind_weights(module);
    bind_operations(module);
    bind_layers(module);
}
