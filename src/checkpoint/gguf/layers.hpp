// What a GGUF model's tensors and keys mean: each layer's MoE block, as llama.cpp builds it.
#pragma once

#include "checkpoint/gguf/reader.hpp"
#include "checkpoint/model.hpp"

namespace moeblas::impl::gguf {

// Fills in model.layers. What is wrong with one layer becomes its obstacle, and leaves the rest of the model usable.
void find_layers(const Metadata& metadata, Model& model);

}  // namespace moeblas::impl::gguf
