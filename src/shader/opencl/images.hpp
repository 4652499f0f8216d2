#pragma once

#include <map>
#include <mutex>

#include "shader/opencl/api.hpp"

namespace moeblas::impl::opencl {

// The images through which kernels/images.inc reads buffers of packed weights. Any thread may use it.
class Images {
public:
    static constexpr int64_t kPixelBytes = 16;

    void add(cl_context context, cl_mem buffer, int64_t bytes) {
        const cl_image_format format{CL_RGBA, CL_UNSIGNED_INT32};
        cl_image_desc shape{CL_MEM_OBJECT_IMAGE1D_BUFFER, static_cast<size_t>(bytes / kPixelBytes)};
        shape.buffer = buffer;
        cl_int result = CL_SUCCESS;
        Owned<cl_mem> image(cl().CreateImage(context, CL_MEM_READ_ONLY, &format, &shape, nullptr, &result),
                            cl().ReleaseMemObject);
        check(result, "making an image of weights");
        const std::scoped_lock lock(mutex_);
        images_.emplace(buffer, std::move(image));
    }
    // Any buffer may be given.
    void remove(const void* buffer) noexcept {
        const std::scoped_lock lock(mutex_);
        images_.erase(buffer);
    }
    cl_mem of(const void* buffer) const {
        const std::scoped_lock lock(mutex_);
        return images_.at(buffer).get();
    }

private:
    mutable std::mutex mutex_;
    std::map<const void*, Owned<cl_mem>> images_;
};

}  // namespace moeblas::impl::opencl
