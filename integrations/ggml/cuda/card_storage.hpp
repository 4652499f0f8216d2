// The plug-in's buffer type for a card. Its memory is one of ggml's own CUDA buffers, and it reports packed sizes, so
// llama.cpp's accounts of the card's memory stay true. Weights are packed in place as they are written. Any other
// tensor, such as an adapter's floats, is handed on to ggml's buffer as it is placed.
#pragma once

#include "../stack.hpp"
#include "card.hpp"

namespace moeblas::ggml::cuda {

Api3::TypeTable make_buffer_type(Card& card);

// Quantized weights, and stacks of 16-bit experts. ggml keeps the other floats, which it multiplies as well.
bool is_worth_packing(const Tensor& tensor);
// The card whose buffer type holds the tensor, or the one that it views; or null.
Card* card_of(const Tensor& tensor);
// Whether the node has an operand in the plug-in's buffers on the host.
bool reads_host_memory(const Tensor& node);
// Packed weights, and experts in host memory.
bool takes_on_card(const Tensor& product);

struct FreeBuffer {
    void operator()(Buffer* buffer) const;
};
// In ggml's own type for a card.
using StockBuffer = std::unique_ptr<Buffer, FreeBuffer>;
size_t stock_bytes(const Card& card, const Tensor& tensor);
// Null if the card is full.
StockBuffer allocate_stock(const Card& card, size_t bytes);
// A tensor like this one at the start of the buffer, which holds these bytes.
Tensor copy_into(const StockBuffer& buffer, Tensor like, const void* from);

// Throws if it was never written.
const Stack& packed_stack(const Tensor& stack);
// As Site::make_plain. The weights gain a plain copy on the card, on the first call.
void point_at_plain_copy(Tensor& copy);

}  // namespace moeblas::ggml::cuda
