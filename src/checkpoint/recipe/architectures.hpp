// A model's files say little about its MoE block: the rest follows from the name of its architecture. One table, in
// architectures.cpp, holds that knowledge for both file formats.
//
// A row first describes the block as it is where no key says otherwise. It then lists the keys that may say otherwise,
// for each format apart, because a GGUF file means what it means to llama.cpp and a folder what it means to
// transformers. The two read different keys and have different defaults, and a key that they do not read for an
// architecture must change nothing here either.
//
// To add an architecture, add its row. tests/python/test_architectures.py then compares it with llama.cpp, and settings
// in tests/python/model_types.py have it compared with transformers.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "checkpoint/keys.hpp"
#include "moeblas/ops.h"

namespace moeblas::impl {

enum class Presence : uint8_t { kNever, kOptional, kAlways };

inline bool wanted(Presence need, bool present) {
    return need == Presence::kAlways || (need == Presence::kOptional && present);
}

// The routing keys that llama.cpp reads. Without them, it neither renormalizes nor scales.
struct GgufKeys {
    bool scoring = false;               // expert_gating_func
    std::optional<bool> renormalize{};  // expert_weights_norm, with its default
    bool scale = false;                 // expert_weights_scale
    bool experts_by_layer = false;      // expert_count is only the most that a layer has
};

// The keys that transformers reads. Those with a value here are read, and that value is their default.
struct ConfigKeys {
    using Names = std::array<std::string_view, 2>;  // where both are given, the first counts

    int32_t top_k = 0;
    std::optional<bool> renormalize{};
    std::optional<float> scale{};
    int32_t groups = 0, groups_used = 0;
    int32_t shared = 0;                 // an optional shared expert is there unless this is 0
    bool null_is_default = false;       // for the scale and the groups
    bool softmax_renormalizes = false;  // whatever the key says
    bool only_silu = false;             // the activation's key reaches only the shared expert
    bool interleaved = false;           // the rows of gate_up_proj
    bool lists_by_layer = false;        // a count may be a list, with an entry for each layer

    // An empty name is not read.
    Names experts_key{"num_experts", "num_local_experts"};
    Names top_k_key{"num_experts_per_tok"};
    Names width_key{"moe_intermediate_size"};
    Names renormalize_key{"norm_topk_prob"};
    Names groups_key{"n_group"};
    Names scale_key{"routed_scaling_factor"};
    Names shared_key{"n_shared_experts"};
    std::string_view activation_key = "hidden_act";
    std::string_view scoring_key{}, method_key{};
    std::string_view selection_bias_key{};  // turns the bias off if it is false
    std::string_view combination_key{};     // "average" or "sum", of the routed and the shared experts
    std::string_view soft_cap_key{};        // of the router's logits, which must be 0
    Names limits_key{"swiglu_limits"}, shared_limits_key{"swiglu_limits_shared"};
};

struct Architecture {
    // Its name in config.json, and in GGUF. One of them may be empty.
    std::string_view model_type{}, gguf{};

    moeblas_scoring scoring = MOEBLAS_SOFTMAX;
    bool renormalize = false;
    Presence selection_bias = Presence::kNever;  // only GGUF files may leave an optional one out
    bool hashed_layers = false;                  // some layers look their experts up by the token's id
    bool biases = false;                         // on the router and every projection
    moeblas_activation activation = MOEBLAS_SILU;
    bool gated = true;
    bool weight_on_input = false;
    Presence latent = Presence::kNever;
    Presence shared = Presence::kNever;
    bool shared_gate = false;
    bool shared_is_dense = false;  // it has the names of a dense layer's block
    bool shared_is_unclamped = false;
    float scale_with_shared = 1;  // on the block's output, if there is a shared expert
    bool own_norms = false;       // see MoeBlock::norms; the layer's dense block is no part of the MoE block
    // A recipe cannot say what the rest of the block does, so it is the routed experts alone, and has no router.
    bool routed_only = false;
    // How the names start of tensors that lie among the block's, but are used before or after it.
    std::array<std::string_view, 4> outside{};

    GgufKeys gguf_keys{};
    ConfigKeys config{};

    bool is_outside(std::string_view tensor) const;
};

using ArchitectureName = std::string_view Architecture::*;
// Null if there is none.
const Architecture* find_architecture(ArchitectureName format, std::string_view name);
const Architecture& require_architecture(ArchitectureName format, std::string_view name);

struct RoutingKeys {
    std::string top_k, groups, groups_used;
};
// Fills in what all architectures have. Until then, top_k and the groups are the defaults, or 0.
void read_top_k(const Keys& keys, const RoutingKeys& names, int64_t experts, moeblas_route_desc& routing);

}  // namespace moeblas::impl
