// The plug-in's buffer type. A buffer is plain memory, except that weights written to it whole are kept
// elsewhere, packed or as a second mapping of the model's file, and the buffer's own pages for them stay untouched.
#pragma once

#include <memory>

#include "patterns.hpp"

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

// Gives the type its device, once.
void make_own_buffer_type(Device* device);
BufferType* own_buffer_type();
// Of the tensor, or of the one that it views.
bool is_in_own_buffer(const Tensor& tensor);

// For a tensor in host memory or in one of our buffers. Null if it was packed with other boundaries.
std::shared_ptr<const Weights> weights_for(const Rows& rows);
// How many rows at a time weights_for can give.
int64_t rows_per_part(const Tensor& stack);
bool is_packed(const Tensor& stack);
// Where ggml's own kernels can read a tensor or a view. Packed weights gain a plain copy for that, on the first call.
void* plain_data(const Tensor& tensor);

}  // namespace moeblas::ggml
