#include "shader/opencl/api.hpp"

#include "base/error.hpp"
#include "os/libraries.hpp"

namespace moeblas::impl::opencl {
namespace {

Api load() {
    void* library = load_library("libOpenCL.so.1");
    if (library == nullptr) library = load_library("libOpenCL.so");  // Android's name
    if (library == nullptr) fail(MOEBLAS_NO_DEVICE, "no OpenCL device: libOpenCL.so.1 is not installed");
    const auto find = [&](const char* name) {
        // What the program already has comes first, as it would if we were linked: its own loader, or a tool's.
        void* function = program_symbol(name);
        if (function == nullptr) function = library_symbol(library, name);
        if (function == nullptr) fail(MOEBLAS_NO_DEVICE, "OpenCL 1.2 is needed, but the loader has no {}", name);
        return function;
    };
    Api api{};
#define MOEBLAS_FIND(name) api.name = reinterpret_cast<decltype(api.name)>(find("cl" #name));
    MOEBLAS_OPENCL_FUNCTIONS(MOEBLAS_FIND)
#undef MOEBLAS_FIND
    return api;
}

}  // namespace

void check(cl_int result, const char* doing) {
    switch (result) {
        case CL_SUCCESS:
            return;
        case CL_MEM_OBJECT_ALLOCATION_FAILURE:
            fail(MOEBLAS_OUT_OF_MEMORY, "{} failed: the device is out of memory", doing);
        case CL_OUT_OF_HOST_MEMORY:
            fail(MOEBLAS_OUT_OF_MEMORY, "{} failed: the host is out of memory", doing);
        case CL_INVALID_MEM_OBJECT:
            fail(MOEBLAS_INVALID_ARGUMENT, "{} failed: on OpenCL, `data` must be a cl_mem", doing);
        default:
            fail(MOEBLAS_DEVICE_ERROR, "{} failed with OpenCL error {}", doing, result);
    }
}

const Api& cl() {
    static const Api api = load();
    return api;
}

}  // namespace moeblas::impl::opencl
