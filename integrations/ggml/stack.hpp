// A tensor of weights, a stack of experts or one matrix, as moeblas holds it.
#pragma once

#include <functional>
#include <memory>

#include "patterns.hpp"

namespace moeblas::ggml {

// False if the work ran out of memory.
template <class Work>
bool had_memory(const Work& work) {
    try {
        work();
        return true;
    } catch (const Error& error) {
        if (error.status() != MOEBLAS_OUT_OF_MEMORY) throw;
    } catch (const std::bad_alloc&) {
    }
    return false;
}

// `data` is where the whole stack lies.
moeblas_tensor describe(const Rows& rows, const void* data);

// One part, or the two halves of a tensor that holds both gate and up: a fused call needs those as weights of their
// own.
std::vector<Rows> parts_of(const Tensor& stack);

class Stack {
public:
    // `make` is called for each of parts_of(stack), in order.
    Stack(const Tensor& stack, bool packed, const std::function<Weights(const Rows&)>& make);

    // If not, the weights are borrowed, and ggml's kernels can read them too.
    bool packed() const { return packed_; }
    size_t bytes() const { return experts_ * expert_bytes_; }
    int64_t part_rows() const { return part_rows_; }
    // Null if the rows are not one of the parts.
    std::shared_ptr<const Weights> part(const Rows& rows) const {
        return rows.count == part_rows_ && rows.first % part_rows_ == 0 ? parts_.at(rows.first / part_rows_) : nullptr;
    }
    // Writes the bytes that the file had to host memory.
    void unpack(std::byte* to) const;

private:
    bool packed_;
    size_t experts_, expert_bytes_;
    int64_t part_rows_ = 0;
    std::vector<std::shared_ptr<const Weights>> parts_;
};

}  // namespace moeblas::ggml
