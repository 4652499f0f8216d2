#include "checkpoint/recipe/architectures.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numbers>
#include <set>

#include "base/error.hpp"

namespace moeblas::impl {
namespace {

using enum Presence;

constexpr GgufKeys kAllKeys{.scoring = true, .renormalize = false, .scale = true};
constexpr GgufKeys kWeightKeys{.renormalize = false, .scale = true};
constexpr ConfigKeys::Names kExperts{"num_experts"}, kLocalExperts{"num_local_experts"};
constexpr ConfigKeys::Names kEitherExperts = ConfigKeys{}.experts_key;
constexpr ConfigKeys::Names kRoutedExperts{"num_local_experts", "n_routed_experts"};

// Families of rows, which differ only in their names and in the defaults of transformers.
// clang-format off
constexpr ConfigKeys mixtral_keys(int32_t top_k, ConfigKeys::Names experts_key = kEitherExperts, int32_t shared = 0) {
    return {.top_k = top_k, .shared = shared, .experts_key = experts_key, .width_key = {"intermediate_size"},
            .shared_key = {"shared_intermediate_size"}};
}

constexpr Architecture like_qwen2(std::string_view model_type, std::string_view gguf, bool renormalize,
                                  int32_t top_k, std::optional<bool> norm_topk_prob = {}) {
    return {.model_type = model_type, .gguf = gguf, .renormalize = renormalize, .shared = kAlways, .shared_gate = true,
            .config = {.top_k = top_k, .renormalize = norm_topk_prob, .experts_key = kExperts}};
}

// A sigmoid with a selection bias, and a shared expert.
constexpr Architecture biased_sigmoid(std::string_view model_type, std::string_view gguf, Presence selection_bias,
                                      ConfigKeys config = {}) {
    return {.model_type = model_type, .gguf = gguf, .scoring = MOEBLAS_SIGMOID, .renormalize = true,
            .selection_bias = selection_bias, .shared = kOptional, .gguf_keys = kAllKeys, .config = config};
}

constexpr Architecture like_deepseek(std::string_view model_type, std::string_view gguf, int32_t top_k, float scale,
                                     int32_t groups = 1, int32_t groups_used = 1) {
    return biased_sigmoid(model_type, gguf, kAlways,
                          {.top_k = top_k, .renormalize = true, .scale = scale, .groups = groups,
                           .groups_used = groups_used, .shared = 1, .experts_key = kRoutedExperts});
}

// The same with a clamp before SiLU.
constexpr Architecture clamped_deepseek(std::string_view model_type, std::string_view gguf, float scale,
                                        Presence selection_bias, bool shared_is_unclamped) {
    Architecture row = like_deepseek(model_type, gguf, 8, scale);
    row.selection_bias = selection_bias;
    row.activation = MOEBLAS_SILU_CLAMP_BEFORE;
    row.shared_is_unclamped = shared_is_unclamped;
    return row;
}

constexpr Architecture like_deepseek_v2(std::string_view model_type, int32_t top_k) {
    return {.model_type = model_type, .shared = kOptional,
            .config = {.top_k = top_k, .scale = 1, .shared = 2, .experts_key = {"num_experts", "n_routed_experts"},
                       .method_key = "topk_method"}};
}

// A softmax unless the file's keys say otherwise.
constexpr Architecture like_deepseek2(std::string_view gguf) {
    return {.gguf = gguf, .selection_bias = kOptional, .shared = kOptional, .gguf_keys = kAllKeys};
}

constexpr Architecture like_deepseek_v4(std::string_view model_type, std::string_view gguf) {
    return {.model_type = model_type, .gguf = gguf, .scoring = MOEBLAS_SQRT_SOFTPLUS, .renormalize = true,
            .selection_bias = kAlways, .hashed_layers = true, .activation = MOEBLAS_SILU_CLAMP_BEFORE,
            .shared = kAlways,
            .outside = {"exp_probs_b_vl.", "gate.bias_vl"},  // the selection bias of an image's tokens
            .gguf_keys = kAllKeys,
            .config = {.top_k = 6, .scale = 1.5F, .experts_key = kRoutedExperts,
                       .width_key = {"intermediate_size", "moe_intermediate_size"}, .scoring_key = "scoring_func"}};
}

constexpr Architecture like_inkling2(std::string_view model_type, std::string_view gguf) {
    return {.model_type = model_type, .gguf = gguf, .scoring = MOEBLAS_SIGMOID, .renormalize = true,
            .selection_bias = kOptional, .activation = MOEBLAS_SITU, .outside = {"ffn_post_conv.", "ffn_res_query."},
            .gguf_keys = {.scale = true},
            .config = {.top_k = 8, .scale = 8, .experts_key = kRoutedExperts,
                       .width_key = {"intermediate_size", "moe_intermediate_size"},
                       .scale_key = {"routed_scaling_factor", "route_scale"}, .activation_key = "",
                       .scoring_key = "scoring_func"}};
}

constexpr Architecture like_kolibri(std::string_view model_type, std::string_view gguf) {
    return {.model_type = model_type, .gguf = gguf, .scoring = MOEBLAS_SIGMOID_LOGIT_BIAS, .selection_bias = kAlways,
            .shared = kAlways, .gguf_keys = {.scoring = true, .renormalize = false},
            .config = {.top_k = 6, .renormalize = false}};
}

constexpr Architecture like_nemotron(std::string_view model_type, std::string_view gguf) {
    return {.model_type = model_type, .gguf = gguf, .scoring = MOEBLAS_SIGMOID, .selection_bias = kAlways,
            .activation = MOEBLAS_RELU_SQUARED, .gated = false, .latent = kOptional, .shared = kAlways,
            .gguf_keys = {.renormalize = false, .scale = true, .experts_by_layer = true},
            .config = {.top_k = 2, .renormalize = true, .scale = 1, .groups = 1, .groups_used = 1,
                       .experts_key = kRoutedExperts, .activation_key = "mlp_hidden_act"}};
}

constexpr Architecture like_mixtral(std::string_view gguf, Presence shared = kNever) {
    return {.gguf = gguf, .renormalize = true, .shared = shared};
}

// For a multimodal model, model_type is that of its text_config.
constexpr auto kArchitectures = std::to_array<Architecture>({
    biased_sigmoid("afmoe", "afmoe", kAlways,
                   {.top_k = 6, .scale = 1, .shared = 2, .experts_key = kExperts, .scale_key = {"route_scale"},
                    .shared_key = {"num_shared_experts"}}),
    {.gguf = "arctic", .renormalize = true, .outside = {"ffn_norm_exps.", "ffn_gate.", "ffn_up.", "ffn_down."}},
    {.model_type = "aria_text", .renormalize = true, .shared = kAlways,
     .config = {.top_k = 2, .only_silu = true, .experts_key = {"moe_num_experts"}, .top_k_key = {"moe_topk"},
                .width_key = {"intermediate_size"}}},
    {.model_type = "axk1", .scoring = MOEBLAS_SIGMOID, .selection_bias = kAlways, .shared = kOptional,
     .outside = {"post_mlp_layernorm."}, .config = like_deepseek("", "", 8, 2.5F, 8, 4).config},
    biased_sigmoid("axk2", "", kAlways,
                   {.top_k = 8, .renormalize = true, .scale = 2.5F, .groups = 1, .groups_used = 1, .shared = 1,
                    .null_is_default = true, .experts_key = kRoutedExperts}),
    {.model_type = "bailing_hybrid", .gguf = "bailingmoe3", .scoring = MOEBLAS_SIGMOID, .selection_bias = kAlways,
     .activation = MOEBLAS_SILU_CLAMP_AFTER, .shared = kAlways, .gguf_keys = kAllKeys,
     .config = {.top_k = 8, .renormalize = true, .scale = 2.5F, .groups = 8, .groups_used = 4,
                .top_k_key = {"num_experts_per_token", "num_experts_per_tok"},
                .renormalize_key = {"moe_renormalize", "norm_topk_prob"}, .groups_key = {"num_expert_group", "n_group"},
                .limits_key = {"swiglu_limits", "expert_swiglu_limit_list"},
                .shared_limits_key = {"swiglu_limits_shared", "share_expert_swiglu_limit_list"}}},
    {.gguf = "bailingmoe", .shared = kAlways, .gguf_keys = kWeightKeys},
    biased_sigmoid("", "bailingmoe2", kOptional),
    {.model_type = "beam", .gguf = "beam", .scoring = MOEBLAS_SIGMOID, .selection_bias = kAlways, .gguf_keys = kAllKeys,
     .config = {.top_k = 8, .renormalize = true, .scale = 2.5F, .groups = 8, .groups_used = 4,
                .experts_key = kExperts}},
    like_qwen2("", "clover_moe", true, 0),
    {.gguf = "cohere2moe", .scoring = MOEBLAS_SIGMOID, .shared = kOptional, .scale_with_shared = 0.5F,
     .gguf_keys = kAllKeys},
    {.model_type = "cohere2_moe", .renormalize = true, .shared = kOptional, .scale_with_shared = 0.5F,
     .config = {.top_k = 2, .renormalize = true, .softmax_renormalizes = true, .experts_key = kExperts,
                .width_key = {"intermediate_size"}, .shared_key = {"num_shared_experts"},
                .scoring_key = "expert_selection_fn", .combination_key = "shared_expert_combination_strategy"}},
    like_mixtral("dbrx"),
    {.gguf = "deepseek", .shared = kAlways, .gguf_keys = {.scale = true}},
    // One name in GGUF stands for DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash.
    like_deepseek2("deepseek2"),
    like_deepseek2("deepseek2-ocr"),
    like_deepseek_v2("deepseek_ocr2_text", 0),
    like_deepseek_v2("deepseek_v2", 0),
    like_deepseek("deepseek_v3", "", 8, 2.5F, 8, 4),
    like_deepseek("deepseek_v32", "deepseek32", 8, 2.5F, 8, 4),
    like_deepseek_v4("deepseek_v4", "deepseek4"),
    like_deepseek_v4("", "deepseek41"),
    biased_sigmoid("dots1", "dots1", kOptional,
                   {.renormalize = false, .scale = 1, .groups = 1, .groups_used = 1, .shared = 1,
                    .experts_key = kRoutedExperts}),
    like_deepseek("dots3_note_text", "dots3note", 8, 1),
    {.model_type = "ernie4_5_moe", .gguf = "ernie4_5-moe", .renormalize = true, .selection_bias = kOptional,
     .shared = kOptional,
     .config = {.top_k = 6, .shared = 2, .experts_key = {"num_experts", "moe_num_experts"},
                .top_k_key = {"num_experts_per_tok", "moe_k"}, .shared_key = {"moe_num_shared_experts"}}},
    biased_sigmoid("exaone_moe", "exaone-moe", kOptional,
                   {.top_k = 8, .renormalize = true, .scale = 2.5F, .groups = 1, .groups_used = 1, .shared = 1,
                    .experts_key = kExperts, .shared_key = {"num_shared_experts"}}),
    {.model_type = "flex_olmo", .config = {.top_k = 5, .renormalize = false, .width_key = {"intermediate_size"}}},
    biased_sigmoid("", "flint", kOptional),
    {.model_type = "flint", .scoring = MOEBLAS_SIGMOID, .shared = kAlways,
     .config = {.top_k = 6, .renormalize = true, .experts_key = kExperts}},
    {.model_type = "gemma4_text", .gguf = "gemma4", .renormalize = true, .activation = MOEBLAS_GELU_TANH,
     .own_norms = true,
     .config = {.experts_key = kExperts, .top_k_key = {"top_k_experts"}, .activation_key = "hidden_activation"}},
    like_deepseek("glm4_moe", "glm4moe", 8, 1),
    like_deepseek("glm4_moe_lite", "", 4, 1.8F),
    like_deepseek("glm4v_moe_text", "", 8, 1),
    clamped_deepseek("glm5_next_text", "glm5-next", 2.5F, kAlways, false),
    like_deepseek("glm_moe_dsa", "glm-dsa", 8, 2.5F),
    // A softmax over the chosen logits is a softmax over all of them, renormalized.
    {.model_type = "gpt_oss", .gguf = "gpt-oss", .renormalize = true, .biases = true, .activation = MOEBLAS_SWIGLU_OAI,
     .config = {.top_k = 4, .interleaved = true, .width_key = {"intermediate_size"}, .activation_key = ""}},
    like_mixtral("granite", kOptional),
    {.model_type = "granitemoe", .renormalize = true, .config = mixtral_keys(2, kLocalExperts)},
    {.model_type = "granitemoe_swa", .gguf = "granite_swa", .renormalize = true, .shared = kOptional,
     .config = mixtral_keys(2, kLocalExperts)},
    {.model_type = "granitemoehybrid", .gguf = "granitehybrid", .renormalize = true, .shared = kOptional,
     .config = mixtral_keys(2, kLocalExperts, 1024)},
    {.model_type = "granitemoeshared", .gguf = "granitemoe", .renormalize = true, .shared = kOptional,
     .config = mixtral_keys(2, kLocalExperts)},
    {.gguf = "grok", .renormalize = true, .activation = MOEBLAS_GELU_TANH, .shared = kOptional, .shared_is_dense = true,
     .scale_with_shared = std::numbers::sqrt2_v<float> / 2},
    {.model_type = "hunyuan_v1_moe", .gguf = "hunyuan-moe", .renormalize = true, .shared = kAlways,
     .config = {.top_k = 1, .lists_by_layer = true, .top_k_key = {"num_experts_per_tok", "moe_topk"},
                .width_key = {"intermediate_size"}}},
    biased_sigmoid("hy_v3", "hy_v3", kOptional,
                   {.top_k = 8, .scale = 2.826F, .shared = 1, .scale_key = {"router_scaling_factor"},
                    .shared_key = {"num_shared_experts"}}),
    clamped_deepseek("hy_v4", "hy_v4", 2.827F, kOptional, true),
    clamped_deepseek("hy_v4_vl_text", "", 2.827F, kAlways, true),
    // The router's weights are normalized together with those of the shared experts.
    {.model_type = "inkling_text", .routed_only = true,
     .config = {.top_k = 6, .experts_key = kRoutedExperts, .width_key = {}}},
    like_inkling2("inkling2_loop_text", "inkling2_loop"),
    like_inkling2("inkling2_text", "inkling2"),
    {.model_type = "jamba", .gguf = "jamba", .config = mixtral_keys(2)},
    biased_sigmoid("", "k2-horizon", kOptional),
    // A norm comes between the latent experts and their projection.
    {.gguf = "kimi-k3", .activation = MOEBLAS_SITU, .routed_only = true},
    {.gguf = "kimi-k31", .activation = MOEBLAS_SITU, .routed_only = true},
    like_deepseek("kimi_k2", "", 8, 2.5F, 8, 4),
    {.gguf = "kimi-linear", .scoring = MOEBLAS_SIGMOID, .renormalize = true, .selection_bias = kAlways,
     .shared = kAlways, .gguf_keys = {.scoring = true, .scale = true}},
    biased_sigmoid("kimi_linear", "", kAlways,
                   {.top_k = 8, .renormalize = true, .scale = 2.446F, .groups = 1, .groups_used = 1, .shared = 1,
                    .top_k_key = {"num_experts_per_token", "num_experts_per_tok"},
                    .renormalize_key = {"moe_renormalize", "norm_topk_prob"},
                    .groups_key = {"num_expert_group", "n_group"},
                    .shared_key = {"num_shared_experts", "n_shared_experts"}}),
    like_kolibri("kolibri1", "kolibri1"),
    like_kolibri("kolibri1_1", ""),
    {.model_type = "laguna", .gguf = "laguna", .scoring = MOEBLAS_SIGMOID, .renormalize = true,
     .selection_bias = kAlways, .shared = kAlways, .gguf_keys = kAllKeys,
     .config = {.top_k = 8, .scale = 1, .experts_key = kExperts, .scale_key = {"moe_routed_scaling_factor"},
                .soft_cap_key = "moe_router_logit_softcapping"}},
    {.model_type = "lara_mini", .shared = kAlways, .config = {.top_k = 4, .renormalize = true}},
    {.model_type = "lfm2_moe", .gguf = "lfm2moe", .scoring = MOEBLAS_SIGMOID, .renormalize = true,
     .selection_bias = kAlways, .gguf_keys = {.scoring = true},
     .config = {.top_k = 4, .renormalize = true, .scale = 1, .experts_key = kExperts, .activation_key = "",
                .selection_bias_key = "use_expert_bias"}},
    {.gguf = "llada-moe"},
    like_mixtral("llama-embed"),
    {.model_type = "llama4_text", .gguf = "llama4", .scoring = MOEBLAS_SIGMOID, .weight_on_input = true,
     .shared = kAlways, .config = mixtral_keys(1, kLocalExperts)},
    // Some of the router's experts pass their input on unchanged.
    {.model_type = "longcat_flash", .routed_only = true,
     .config = {.top_k = 12, .experts_key = kRoutedExperts, .top_k_key = {"num_experts_per_tok", "moe_topk"},
                .width_key = {"moe_intermediate_size", "expert_ffn_hidden_size"}}},
    {.gguf = "maion-coder", .renormalize = true, .latent = kAlways},
    {.gguf = "maple", .renormalize = true, .activation = MOEBLAS_SILU_CLAMP_BEFORE},
    {.model_type = "mellum", .gguf = "mellum", .gguf_keys = {.scoring = true, .renormalize = true},
     .config = {.top_k = 8, .renormalize = true}},
    {.model_type = "mimo_v2_flash", .gguf = "mimo2", .scoring = MOEBLAS_SIGMOID, .renormalize = true,
     .selection_bias = kOptional,
     .config = {.top_k = 8, .renormalize = true, .scale = 1, .groups = 1, .groups_used = 1,
                .null_is_default = true, .experts_key = kRoutedExperts}},
    like_mixtral("minicpm"),
    like_deepseek("minicpm5_moe", "", 16, 3.66F),
    {.model_type = "minimax", .gguf = "minimax-01", .renormalize = true, .config = mixtral_keys(2)},
    {.model_type = "minimax_m2", .gguf = "minimax-m2", .scoring = MOEBLAS_SIGMOID, .renormalize = true,
     .selection_bias = kAlways, .gguf_keys = {.scoring = true}, .config = mixtral_keys(8)},
    {.model_type = "minimax_m3_vl_text", .gguf = "minimax-m3", .scoring = MOEBLAS_SIGMOID, .renormalize = true,
     .selection_bias = kAlways, .activation = MOEBLAS_SWIGLU_OAI, .shared = kAlways, .gguf_keys = kAllKeys,
     .config = {.top_k = 4, .scale = 2, .width_key = {"intermediate_size"}, .activation_key = ""}},
    // llama.cpp loads a shared expert for it, but does not run it.
    {.gguf = "mistral3", .renormalize = true, .outside = {"ffn_norm_ada_"}},
    like_deepseek2("mistral4"),
    {.model_type = "mistral4", .shared = kOptional,
     .config = {.top_k = 4, .renormalize = true, .scale = 1, .groups = 1, .groups_used = 1, .shared = 1,
                .experts_key = kRoutedExperts}},
    {.model_type = "mistral_large4_text", .gguf = "mistral-large4", .renormalize = true, .shared = kOptional,
     .gguf_keys = kAllKeys,
     .config = {.top_k = 4, .scale = 1, .groups = 1, .groups_used = 1, .shared = 1, .experts_key = kRoutedExperts}},
    {.model_type = "mixtral", .gguf = "llama", .renormalize = true, .config = mixtral_keys(2)},
    like_nemotron("", "nemotron_h"),
    like_nemotron("nemotron_h", "nemotron_h_moe"),
    {.gguf = "nomic-bert-moe", .activation = MOEBLAS_GELU_TANH, .gated = false},
    {.model_type = "olmoe", .gguf = "olmoe",
     .config = {.top_k = 8, .renormalize = false, .width_key = {"intermediate_size"}}},
    {.model_type = "openai_privacy_filter", .renormalize = true, .biases = true, .activation = MOEBLAS_SWIGLU_OAI,
     .config = {.top_k = 4, .width_key = {"intermediate_size"}, .activation_key = ""}},
    // llama.cpp routes it as Mixtral. transformers has its own SparseMixer.
    like_mixtral("phimoe"),
    {.model_type = "phimoe", .routed_only = true, .config = mixtral_keys(2, kLocalExperts)},
    like_qwen2("qwen2_moe", "qwen2moe", false, 4, false),
    like_qwen2("qwen3_5_moe_text", "qwen35moe", true, 8),
    {.model_type = "qwen3_moe", .gguf = "qwen3moe", .renormalize = true, .config = {.top_k = 8, .renormalize = false}},
    like_qwen2("qwen3_next", "qwen3next", true, 10, true),
    {.model_type = "qwen3_omni_moe_text", .config = {.top_k = 8, .renormalize = true, .experts_key = kExperts}},
    {.model_type = "qwen3_vl_moe_text", .gguf = "qwen3vlmoe", .renormalize = true, .config = {.top_k = 4}},
    like_qwen2("qwen4_exp_text", "qwen4exp", true, 10, true),
    like_qwen2("qwen4_moe_text", "", true, 10, true),
    like_mixtral("rnd1"),
    // The router sees the layer's input, from before attention.
    {.gguf = "smallthinker", .activation = MOEBLAS_RELU, .routed_only = true},
    like_deepseek("solar_open", "", 8, 1),
    {.model_type = "step3p5", .gguf = "step35", .scoring = MOEBLAS_SIGMOID, .renormalize = true,
     .selection_bias = kOptional, .activation = MOEBLAS_SILU_CLAMP_AFTER, .shared = kAlways, .gguf_keys = kAllKeys,
     .config = {.top_k = 8, .scale = 1, .experts_key = {"moe_num_experts", "n_routed_experts"},
                .top_k_key = {"moe_top_k", "num_experts_per_tok"}, .scale_key = {"moe_router_scaling_factor"},
                .activation_key = ""}},
    like_deepseek_v2("unlimited_ocr_text", 6),
    like_deepseek2("xing4_0"),
    // The router is a network with a state, which may also skip the experts.
    {.model_type = "zaya", .routed_only = true, .config = {.top_k = 1, .experts_key = kExperts}},
});
// clang-format on

}  // namespace

bool Architecture::is_outside(std::string_view tensor) const {
    return std::ranges::any_of(outside,
                               [&](std::string_view start) { return !start.empty() && tensor.starts_with(start); });
}

const Architecture* find_architecture(ArchitectureName format, std::string_view name) {
    const auto* found = std::ranges::find(kArchitectures, name, format);
    return name.empty() || found == kArchitectures.end() ? nullptr : found;
}

const Architecture& require_architecture(ArchitectureName format, std::string_view name) {
    if (const Architecture* found = find_architecture(format, name)) return *found;
    std::set<std::string_view> names;
    for (const Architecture& architecture : kArchitectures) names.insert(architecture.*format);
    names.erase("");
    fail(MOEBLAS_UNSUPPORTED, "architecture {:?} is not supported (these are: {})", name, fmt::join(names, ", "));
}

void read_top_k(const Keys& keys, const RoutingKeys& names, int64_t experts, moeblas_route_desc& routing) {
    if (experts > MOEBLAS_MAX_EXPERTS)
        fail(MOEBLAS_UNSUPPORTED, "it has {} experts, and the limit is {}", experts, +MOEBLAS_MAX_EXPERTS);
    routing.struct_size = sizeof(routing);
    routing.experts = static_cast<int32_t>(experts);
    int64_t candidates = experts;
    if (keys.integer(names.groups).value_or(routing.groups) > 1) {
        routing.groups = keys.count_up_to(names.groups, experts / 2, routing.groups);
        if (experts % routing.groups != 0)
            fail(MOEBLAS_BAD_FILE, "{} is {}, which does not divide {} experts", names.groups, routing.groups, experts);
        routing.groups_used = keys.count_up_to(names.groups_used, routing.groups, routing.groups_used);
        candidates = experts / routing.groups * routing.groups_used;
    } else {
        routing.groups = routing.groups_used = 0;
    }
    routing.top_k = keys.count_up_to(names.top_k, std::min<int64_t>(candidates, MOEBLAS_MAX_TOP_K), routing.top_k);
}

}  // namespace moeblas::impl
