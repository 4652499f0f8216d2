#include "census.hpp"

#include <fmt/format.h>

#include "host.hpp"

namespace moeblas::ggml {

void Census::restart() {
    const std::scoped_lock lock(mutex_);
    stacks_.clear();
}

void Census::note(const Tensor& product, bool packed) {
    const Tensor& stack = *product.source[0];
    const std::scoped_lock lock(mutex_);
    if (stack.data != nullptr) stacks_[stack.data] = {stack.extent[2] * stack.stride[2], packed, is_dense(product)};
}

void Census::announce(std::string_view kernels) {
    const std::scoped_lock lock(mutex_);
    size_t bytes = 0;
    size_t packed = 0;
    size_t dense = 0;
    for (const auto& [data, stack] : stacks_) {
        bytes += stack.bytes;
        packed += stack.packed ? 1 : 0;
        dense += stack.dense ? 1 : 0;
    }
    const std::string mode = packed == 0                ? "borrowed"
                             : packed == stacks_.size() ? "packed"
                                                        : fmt::format("{} packed and the rest borrowed", packed);
    const std::string line = fmt::format("took {} expert tensors and {} dense ones ({} MiB), {}, on {} kernels",
                                         stacks_.size() - dense, dense, bytes >> 20, mode, kernels);
    if (!stacks_.empty() && line != std::exchange(last_line_, line)) report(line);
}

}  // namespace moeblas::ggml
