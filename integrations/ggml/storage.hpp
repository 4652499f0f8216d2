// The plug-in's buffer type. A buffer is plain memory, except that a stack of experts written to it whole is kept
// elsewhere, packed or as a second mapping of the model's file, and the buffer's own pages for it are never touched.
#pragma once

#include <memory>

#include "abi.hpp"
#include "moeblas/moeblas.hpp"

namespace moeblas::ggml {

const moeblas::Device& cpu();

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

BufferType* own_buffer_type();

// Whether the tensor has a type and a shape that moeblas can multiply by.
bool is_expert_stack(const Tensor& tensor);

// The rows [first, first + count) of each expert in a stack.
struct Rows {
    const Tensor* stack = nullptr;
    int64_t first = 0, count = 0;
};

// For a tensor in host memory or in one of our buffers. Null if it was packed with other boundaries.
std::shared_ptr<const Weights> weights_for(const Rows& rows);
// How many rows at a time weights_for can give.
int64_t rows_per_part(const Tensor& stack);
bool is_packed(const Tensor& stack);

}  // namespace moeblas::ggml
