// The product and the steps of backend/compat/kernels.hpp.
#pragma once

#include "backend/compat/kernels.hpp"
#include "shader/runtime/context.hpp"

namespace moeblas::impl::shader {

std::unique_ptr<CompatKernels> make_compat(Context& context);

}  // namespace moeblas::impl::shader
