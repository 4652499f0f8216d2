// The plug-in's buffer type. A buffer is plain memory, except that weights written to it whole are kept
// elsewhere, packed or as a second mapping of the model's file, and the buffer's own pages for them stay untouched.
#pragma once

#include "pages.hpp"
#include "stack.hpp"

namespace moeblas::ggml {

const moeblas::Device& cpu();

// Gives the type its device, once.
void make_own_buffer_type(Device* device);
BufferType* own_buffer_type();
// Of the tensor, or of the one that it views.
bool is_in_own_buffer(const Tensor& tensor);

// Null for a tensor that lies in its buffer.
const Stack* held_stack(const Tensor& stack);
bool is_packed(const Tensor& stack);
// The memory that plain_data points into.
Pages pages_of(const Tensor& stack);
// Where ggml's own kernels can read a tensor or a view. Packed weights gain a plain copy for that, on the first call.
void* plain_data(const Tensor& tensor);

}  // namespace moeblas::ggml
