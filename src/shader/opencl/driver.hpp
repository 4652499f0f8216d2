#pragma once

#include "shader/opencl/api.hpp"
#include "shader/runtime/driver.hpp"

namespace moeblas::impl::opencl {

// `queue` becomes the default stream.
std::unique_ptr<shader::Driver> make_driver(Owned<cl_context> context, Owned<cl_command_queue> queue,
                                            shader::Capabilities capabilities);

}  // namespace moeblas::impl::opencl
