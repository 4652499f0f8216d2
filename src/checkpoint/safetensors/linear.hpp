// A linear layer of a safetensors checkpoint, in any dialect. Its tensors' names and types tell the dialect, and
// config.json has what they cannot tell. docs/guide/checkpoints.md has each dialect's tensors.
#pragma once

#include "checkpoint/recipe/moe_block.hpp"
#include "checkpoint/safetensors/quantization.hpp"

namespace moeblas::impl::safetensors {

// The tensors STEM.weight, STEM.weight_scale and so on, or for a bare parameter STEM, then STEM_scale or
// STEM_weight_scale, and so on.
class LinearModule {
public:
    // With `experts`, each tensor is a stack of that many, and this is one of them. They may share a single scale.
    LinearModule(LayerTensors& tensors, std::string stem, int64_t expert = 0, int64_t experts = 0)
        : tensors_(&tensors), stem_(std::move(stem)), expert_(expert), experts_(experts) {}

    bool has(std::string_view role) const { return tensors_->contains(name(role)); }
    bool exists() const { return has("weight") || has("qweight") || has("weight_packed") || has("blocks"); }
    TensorView take(std::string_view role) const;
    std::optional<TensorView> take_if_there(std::string_view role) const;
    void ignore(std::string_view role) const { tensors_->take_if_there(name(role)); }

private:
    std::string name(std::string_view role) const;

    LayerTensors* tensors_;
    std::string stem_;
    int64_t expert_, experts_;
};

// Whether the tensors that hold gate and up, and down, are stored inputs first.
bool are_transposed(const LinearModule& gate_and_up, const LinearModule& down, const QuantizationConfig& quantization);

// Without its bias. Only floats, FP8 and FP4 may be `transposed`, as [K][N].
LinearWeight read_linear(const LinearModule& module, const QuantizationConfig& quantization, bool transposed = false);

// In packed_ints.cpp. The codes have two axes, and are i32, or bytes for the last.
LinearWeight read_gptq(const TensorView& codes, const LinearModule& module, const QuantizationConfig& quantization);
LinearWeight read_awq(const TensorView& codes, const LinearModule& module, const QuantizationConfig& quantization);
LinearWeight read_pack_quantized(const TensorView& codes, const LinearModule& module,
                                 const QuantizationConfig& quantization);
LinearWeight read_quark_int4(const TensorView& codes, const LinearModule& module,
                             const QuantizationConfig& quantization);
LinearWeight read_int_bytes(const TensorView& codes, const LinearModule& module,
                            const QuantizationConfig& quantization);

}  // namespace moeblas::impl::safetensors
