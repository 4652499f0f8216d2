// Which nodes the plug-in asks the host's scheduler for, and which products it then runs itself.
#pragma once

#include "abi.hpp"

namespace moeblas::ggml {

// Whether moeblas can reach the product's weights, and beats ggml's own kernels on them as they lie.
bool takes_on_cpu(const Tensor& product);

// The products that are taken, the steps within their blocks, and whatever else reads the plug-in's buffers.
bool claims(const Tensor& node);

}  // namespace moeblas::ggml
