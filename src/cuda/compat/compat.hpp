#pragma once

#include <memory>

#include "backend/compat/kernels.hpp"
#include "cuda/runtime/context.hpp"

namespace moeblas::impl::cuda {

// The GPU must be open, and outlive the result.
std::unique_ptr<CompatKernels> make_compat_kernels(const DeviceContext& device);

}  // namespace moeblas::impl::cuda
