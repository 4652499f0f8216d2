// OpenCL's functions, which are found at run time.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>
#include <string>
#include <type_traits>

namespace moeblas::impl::opencl {

// Throws what a result stands for: "`doing` failed: ...".
void check(cl_int result, const char* doing);

// clang-format off
#define MOEBLAS_OPENCL_FUNCTIONS(X) \
    X(BuildProgram) X(CreateBuffer) X(CreateCommandQueue) X(CreateContext) X(CreateImage) X(CreateKernel) \
    X(CreateProgramWithBinary) X(CreateProgramWithSource) X(EnqueueMarkerWithWaitList) X(EnqueueMigrateMemObjects) \
    X(EnqueueNDRangeKernel) X(EnqueueReadBuffer) X(EnqueueWriteBuffer) X(Finish) X(GetCommandQueueInfo) \
    X(GetDeviceIDs) X(GetDeviceInfo) X(GetEventProfilingInfo) X(GetKernelWorkGroupInfo) X(GetPlatformIDs) \
    X(GetProgramBuildInfo) X(GetProgramInfo) X(ReleaseCommandQueue) X(ReleaseContext) X(ReleaseEvent) X(ReleaseKernel) \
    X(ReleaseMemObject) X(ReleaseProgram) X(RetainCommandQueue) X(RetainContext) X(SetKernelArg)
// clang-format on

struct Api {
#define MOEBLAS_DECLARE(name) decltype(&cl##name) name;  // NOLINT(bugprone-macro-parentheses)
    MOEBLAS_OPENCL_FUNCTIONS(MOEBLAS_DECLARE)
#undef MOEBLAS_DECLARE
};

// Throws MOEBLAS_NO_DEVICE where there is no loader.
const Api& cl();

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cl_int (*)(Handle)>;

// `get` is one of the clGet...Info functions, and `arguments` are those before the size.
template <class Value, class Get, class... Arguments>
Value query(Get get, Arguments... arguments) {
    Value value{};
    if constexpr (std::is_same_v<Value, std::string>) {
        size_t size = 0;
        check(get(arguments..., 0, nullptr, &size), "asking OpenCL");
        value.resize(size);
        check(get(arguments..., size, value.data(), nullptr), "asking OpenCL");
        value.erase(value.find_last_not_of(std::string(" \0", 2)) + 1);
    } else {
        // NOLINTNEXTLINE(bugprone-sizeof-expression): some values are handles
        check(get(arguments..., sizeof(Value), &value, nullptr), "asking OpenCL");
    }
    return value;
}

}  // namespace moeblas::impl::opencl
