// What a checkpoint's quantization_config says that its tensors cannot, whichever tool wrote it.
#pragma once

#include <array>

#include "checkpoint/safetensors/config.hpp"

namespace moeblas::impl::safetensors {

// Where config.json has its quantization_config.
std::string quantization_prefix(const Config& config);

// The quantization_config. What is wrong with it matters only once a quantized tensor is read.
struct QuantizationConfig {
    explicit QuantizationConfig(const Config& config);

    std::string method;
    std::string why_unsupported;  // why no quantized tensor can be read
    // Layers may differ, so these are all that it names, and a layer's tensors tell which are its own.
    std::vector<int64_t> bits{4};                             // of integers
    std::vector<int64_t> groups;                              // -1 is a whole row
    bool symmetric = false, asymmetric = false;               // if it says so of all weights
    bool act_order = false;                                   // likewise: columns have their groups in a table
    bool zeros_less_one = false, zeros_borrow = false;        // GPTQ's first format
    std::vector<std::array<int64_t, 2>> blocks;               // of FP8: rows and columns
    bool signed_nibbles = false, even_nibbles_first = false;  // Quark's int4

private:
    void read(const Config& config);
};

}  // namespace moeblas::impl::safetensors
