#include "stack.hpp"

#include <cstring>

namespace moeblas::ggml {

moeblas_tensor describe(const Rows& rows, const void* data) {
    const Tensor& stack = *rows.stack;
    return {.type = stack.type,
            .experts = stack.extent[2],
            .rows = rows.count,
            .columns = stack.extent[0],
            .data = data != nullptr ? static_cast<const std::byte*>(data) + rows.first * stack.stride[1] : nullptr,
            .row_stride = static_cast<int64_t>(stack.stride[1]),
            .expert_stride = static_cast<int64_t>(stack.stride[2])};
}

std::vector<Rows> parts_of(const Tensor& stack) {
    const int64_t rows = stack.extent[1];
    if (stack.extent[2] > 1 && std::strstr(stack.name.data(), "gate_up") != nullptr && rows % 2 == 0)
        return {{&stack, 0, rows / 2}, {&stack, rows / 2, rows / 2}};
    return {{&stack, 0, rows}};
}

Stack::Stack(const Tensor& stack, bool packed, const std::function<Weights(const Rows&)>& make)
    : packed_(packed), experts_(stack.extent[2]), expert_bytes_(stack.stride[2]) {
    for (const Rows& rows : parts_of(stack)) {
        part_rows_ = rows.count;
        parts_.push_back(std::make_shared<Weights>(make(rows)));
    }
}

void Stack::unpack(std::byte* to) const {
    if (parts_.size() == 1) return parts_[0]->unpack(std::span(to, bytes()));
    const size_t run = expert_bytes_ / parts_.size();
    std::vector<std::byte> dense(experts_ * run);
    for (const auto& part : parts_) {
        part->unpack(dense);
        for (size_t expert = 0; expert < experts_; ++expert)
            std::memcpy(to + expert * expert_bytes_, &dense[expert * run], run);
        to += run;
    }
}

}  // namespace moeblas::ggml
