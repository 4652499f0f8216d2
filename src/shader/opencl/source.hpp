// A program's text, as a driver's compiler gets it.
#pragma once

#include "shader/runtime/driver.hpp"

namespace moeblas::impl::opencl {

// How a device wants its kernels spelled.
struct Dialect {
    std::string_view tier;  // "ptx", "dot" or "portable"
    bool has_fma, weight_images;
};

// Whether the kernel takes, after its buffers, images of the first two.
bool reads_images(const shader::Program& program, const Dialect& dialect);
// The text needs no options and no other files.
std::string program_text(const shader::Program& program, const Dialect& dialect);

}  // namespace moeblas::impl::opencl
