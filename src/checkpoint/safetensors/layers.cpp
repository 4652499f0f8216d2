// Finds each layer's MoE block among a model folder's tensors, as transformers builds it. The makers' names and those
// of transformers' own modules are both known.
#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "checkpoint/limits.hpp"
#include "checkpoint/recipe/architectures.hpp"
#include "checkpoint/safetensors/linear.hpp"
#include "checkpoint/safetensors/reader.hpp"

namespace moeblas::impl::safetensors {
namespace {

using enum Presence;
using Names = std::initializer_list<const char*>;

std::string text_type(const Config& config) {
    const std::string prefix = text_prefix(config);
    if (const std::string_view own = config.text(prefix + "model_type").value_or(""); !own.empty())
        return std::string(own.substr(0, kMaxNameBytes));
    const std::string outer(config.text("model_type").value_or("").substr(0, kMaxNameBytes));
    return outer == "step3p7" ? "step3p5" : prefix.empty() ? "" : outer + "_text";
}

const Architecture& architecture_of(const Config& config) {
    if (text_type(config).empty())
        fail(MOEBLAS_BAD_FILE, "there is no config.json with a model_type, so the router is unknown");
    return require_architecture(&Architecture::model_type, text_type(config));
}

class MoeBlockReader {
public:
    MoeBlockReader(const Config& config, const QuantizationConfig& quantization, int64_t index, LayerTensors tensors)
        : config_(config),
          key_prefix_(text_prefix(config)),
          architecture_(architecture_of(config)),
          keys_(architecture_.config),
          quantization_(quantization),
          index_(index),
          tensors_(std::move(tensors)) {}

    MoeBlock read() {
        MoeBlock block{.weight_on_input = architecture_.weight_on_input};
        if (!architecture_.routed_only) {
            block.router = read_linear(
                module({"gate", "router", "router.layer", "router.proj", "router.gate", "gate.wg"}), quantization_);
        }
        const int64_t experts =
            block.router ? block.router->rows : config_.count_up_to(key(keys_.experts_key), MOEBLAS_MAX_EXPERTS);
        const int64_t hidden =
            block.router ? block.router->columns : config_.count_up_to(key({"hidden_size"}), MOEBLAS_MAX_WIDTH);
        config_.require_agreement(key(keys_.experts_key), experts);
        config_.require_agreement(key({"hidden_size"}), hidden);
        block.routing = read_routing(experts);
        const int64_t before = std::ssize(tensors_.taken());
        block.routed = read_routed(experts);
        block.routed_tensors.assign(tensors_.taken().begin() + before, tensors_.taken().end());
        if (wanted(architecture_.latent, or_zero({"moe_latent_size"}, 0) != 0)) read_latent(block, hidden);
        block.routed.check(block.latent ? block.latent->down.rows : hidden);
        config_.require_agreement(key(keys_.width_key), block.routed.up[0].rows);
        read_activation(block.routed, keys_.limits_key);
        if (block.router) read_router(block, hidden);
        if (architecture_.shared == kOptional ? or_zero(keys_.shared_key, keys_.shared) > 0
                                              : architecture_.shared == kAlways) {
            ExpertWeights& shared = block.shared.emplace();
            add_expert(shared, start({"shared_experts.", "shared_expert.", "share_expert.", "shared_mlp."}), 0, 0);
            shared.check(hidden);
            read_activation(shared, keys_.shared_limits_key);
            if (architecture_.shared_is_unclamped) shared.limit = 0;
            if (named(keys_.combination_key, {{"sum", 0}, {"average", 1}}, 1) != 0)
                block.scale_output(architecture_.scale_with_shared);
        }
        if (architecture_.shared_gate) {
            block.shared_gate = read_linear(module({"shared_expert_gate"}), quantization_);
            block.shared_gate->require_sizes(1, hidden);
        }
        block.tensors = tensors_.finish(architecture_.model_type);
        return block;
    }

private:
    // Each of these gives the first name that is there, or else the very first, for messages.
    static std::string choose(Names names, const std::function<bool(const char*)>& is_there) {
        const auto* found = std::ranges::find_if(names, is_there);
        return found != names.end() ? *found : *names.begin();
    }
    std::string key(const ConfigKeys::Names& names) const {
        for (const std::string_view name : names) {
            // A layer's own value comes first. Its number is padded to the length of the largest.
            for (int digits = 4; !name.empty() && digits >= 0; --digits) {
                std::string full = digits == 0
                                       ? key_prefix_ + std::string(name)
                                       : fmt::format("{}per_layer_config.{:0{}}.{}", key_prefix_, index_, digits, name);
                if (std::string entry = fmt::format("{}.{}", full, index_); keys_.lists_by_layer && config_.find(entry))
                    return entry;
                if (config_.find(full)) return full;
            }
        }
        return key_prefix_ + std::string(names[names[1].empty() ? 0 : 1]);
    }
    std::string start(Names names) const {
        return choose(names, [&](const char* name) { return tensors_.any_starts_with(name); });
    }
    LinearModule module(Names names, const std::string& stem = "", int64_t expert = 0, int64_t experts = 0) {
        const std::string name =
            choose(names, [&](const char* each) { return LinearModule(tensors_, stem + each).exists(); });
        return {tensors_, stem + name, expert, experts};
    }

    // To transformers, null is not the default. It is false in a condition, and an error anywhere else.
    int64_t or_zero(const ConfigKeys::Names& names, int64_t if_missing) const {
        return config_.find(key(names)) ? config_.integer(key(names)).value_or(0) : if_missing;
    }
    std::string not_null(const ConfigKeys::Names& names) const {
        const std::optional<Keys::Value> value = config_.find(key(names));
        if (value && std::holds_alternative<Keys::Null>(*value)) fail(MOEBLAS_BAD_FILE, "{} is null", key(names));
        return key(names);
    }

    std::string setting(const ConfigKeys::Names& names) const {
        return keys_.null_is_default ? key(names) : not_null(names);
    }

    moeblas_route_desc read_routing(int64_t experts) const {
        moeblas_route_desc routing{.top_k = keys_.top_k,
                                   .renormalize = architecture_.renormalize,
                                   .groups = keys_.groups,
                                   .groups_used = keys_.groups_used};
        routing.scoring =
            named(keys_.scoring_key,
                  {{"softmax", MOEBLAS_SOFTMAX}, {"sigmoid", MOEBLAS_SIGMOID}, {"sqrtsoftplus", MOEBLAS_SQRT_SOFTPLUS}},
                  architecture_.scoring);
        if (keys_.renormalize) routing.renormalize = or_zero(keys_.renormalize_key, *keys_.renormalize) != 0;
        if (keys_.softmax_renormalizes && routing.scoring == MOEBLAS_SOFTMAX) routing.renormalize = 1;
        // In a moeblas_route_desc, a scale of 0 would mean 1.
        if (keys_.scale) routing.scale = positive(setting(keys_.scale_key), *keys_.scale);
        if (const std::string cap = key({keys_.soft_cap_key}); config_.number(cap).value_or(0) > 0)
            fail(MOEBLAS_UNSUPPORTED, "{} is not 0, and a router with capped logits is not supported", cap);
        routing.scoring =
            named(keys_.method_key, {{"greedy", MOEBLAS_SOFTMAX}, {"group_limited_greedy", MOEBLAS_SOFTMAX_GROUP_MAX}},
                  routing.scoring);
        RoutingKeys names{not_null(keys_.top_k_key), "(none)", "(none)"};
        if (keys_.groups != 0 || routing.scoring == MOEBLAS_SOFTMAX_GROUP_MAX)
            names = {names.top_k, setting(keys_.groups_key), setting({"topk_group"})};
        read_top_k(config_, names, experts, routing);
        return routing;
    }

    float positive(const std::string& name, double otherwise) const {
        return finite_number(name, config_.number(name).value_or(otherwise), std::numeric_limits<float>::min());
    }

    int32_t named(std::string_view short_name, std::initializer_list<std::pair<std::string_view, int32_t>> known,
                  int32_t otherwise) const {
        if (short_name.empty()) return otherwise;
        const std::string name = not_null({short_name});
        const std::optional<std::string_view> text = config_.text(name);
        if (!text) return otherwise;
        for (const auto& [word, value] : known) {
            if (word == *text) return value;
        }
        fail(MOEBLAS_UNSUPPORTED, "{} is {:?}, which is not supported", name, text->substr(0, kMaxNameBytes));
    }

    void read_latent(MoeBlock& block, int64_t hidden) {
        const int64_t latent = config_.count_up_to(key({"moe_latent_size"}), MOEBLAS_MAX_WIDTH);
        block.latent = {read_linear(module({"fc1_latent_proj"}), quantization_),
                        read_linear(module({"fc2_latent_proj"}), quantization_)};
        block.latent->down.require_sizes(latent, hidden);
        block.latent->up.require_sizes(hidden, latent);
    }

    // What goes with the router's weights.
    void read_router(MoeBlock& block, int64_t hidden) {
        const int64_t experts = block.routing.experts;
        if (architecture_.hashed_layers && tensors_.contains("gate.tid2eid"))
            return block.set_token_experts(tensors_.take("gate.tid2eid"));
        if (architecture_.biases) block.router_bias = tensors_.take_floats("router.bias", {experts});
        const bool bias_is_off = !keys_.selection_bias_key.empty() && or_zero({keys_.selection_bias_key}, 1) == 0;
        if (architecture_.selection_bias != kNever && !bias_is_off) {
            const std::string name =
                start({"gate.e_score_correction_bias", "e_score_correction_bias", "router_bias", "gate.bias",
                       "expert_bias", "moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias",
                       "gate.expert_bias", "router.expert_bias", "experts.e_score_correction_bias"});
            block.selection_bias = tensors_.take_floats(name, {experts});
        }
        if (architecture_.own_norms) {
            block.expert_scale = tensors_.take_floats("router.per_expert_scale", {experts});
            block.norms = {tensors_.take_floats("router.scale", {hidden}),
                           tensors_.take_floats("pre_feedforward_layernorm_2.weight", {hidden})};
        }
    }

    void read_activation(ExpertWeights& experts, const ConfigKeys::Names& limits) const {
        const moeblas_activation usual = architecture_.activation;
        const bool clamps = usual == MOEBLAS_SILU_CLAMP_BEFORE;
        const bool only_silu = clamps || usual == MOEBLAS_SILU_CLAMP_AFTER || keys_.only_silu;
        experts.activation = only_silu ? named(keys_.activation_key, {{"silu", usual}, {"swish", usual}}, usual)
                                       : named(keys_.activation_key,
                                               {{"silu", MOEBLAS_SILU},
                                                {"swish", MOEBLAS_SILU},
                                                {"gelu", MOEBLAS_GELU},
                                                {"gelu_pytorch_tanh", MOEBLAS_GELU_TANH},
                                                {"gelu_new", MOEBLAS_GELU_TANH},
                                                {"relu", MOEBLAS_RELU},
                                                {"relu2", MOEBLAS_RELU_SQUARED}},
                                               usual);
        if (usual == MOEBLAS_SILU_CLAMP_AFTER)
            experts.limit = finite_number(key(limits), config_.of_layer(key(limits), index_).value_or(0), 0);
        if (clamps || usual == MOEBLAS_SWIGLU_OAI)
            experts.limit = positive(not_null({"swiglu_limit"}), clamps ? 10 : 7);
        if (usual == MOEBLAS_SWIGLU_OAI) experts.alpha = positive(not_null({"swiglu_alpha"}), 1.702);
        if (usual == MOEBLAS_SITU) {
            experts.limit = positive(not_null({"mlp_gate_softcap"}), 4);
            experts.alpha = positive(not_null({"mlp_up_softcap"}), 25);
        }
    }

    ExpertWeights read_routed(int64_t experts) {
        ExpertWeights routed;
        const bool stacked = std::ranges::none_of(std::string_view("0123456789"), [&](char digit) {
            return tensors_.any_starts_with(fmt::format("experts.{}", digit));
        });
        const std::string stack = tensors_.any_starts_with("experts.") ? "experts." : "";
        for (int64_t expert = 0; expert < experts; ++expert)
            add_expert(routed, stacked ? stack : fmt::format("experts.{}.", expert), expert, stacked ? experts : 0);
        return routed;
    }

    LinearWeight read_projection(const LinearModule& projection, bool transposed = false) const {
        LinearWeight matrix = read_linear(projection, quantization_, transposed);
        if (architecture_.biases || projection.has("bias"))
            matrix.bias = projection.take("bias").of_shape({matrix.rows}).of_floats();
        return matrix;
    }

    void add_expert(ExpertWeights& to, const std::string& stem, int64_t expert, int64_t experts) {
        const LinearModule down =
            module({"down_proj", "w2", "output_linear", "fc2", "w2_weight"}, stem, expert, experts);
        const LinearModule both = module({"gate_up_proj", "input_linear", "fc1", "w13_weight"}, stem, expert, experts);
        if (!architecture_.gated || !both.exists()) {
            const bool numbered = LinearModule(tensors_, stem + "w2").exists();
            if (architecture_.gated)
                to.gate.push_back(read_projection(
                    module({numbered ? "w1" : "gate_proj", "w1", "linear_gate"}, stem, expert, experts)));
            to.up.push_back(read_projection(module({numbered ? "w3" : "up_proj", "w3"}, stem, expert, experts)));
            to.down.push_back(read_projection(down));
            return;
        }
        const bool transposed = are_transposed(both, down, quantization_);
        const LinearWeight matrix = read_projection(both, transposed);
        const bool interleaved = keys_.interleaved || tensors_.contains(stem + "w13_weight");
        to.gate.push_back(matrix.half(0, interleaved));
        to.up.push_back(matrix.half(1, interleaved));
        to.down.push_back(read_projection(down, transposed));
    }

    const Config& config_;
    std::string key_prefix_;
    const Architecture& architecture_;
    const ConfigKeys& keys_;
    const QuantizationConfig& quantization_;
    int64_t index_;
    LayerTensors tensors_;
};

// Where the language model's layers are.
std::string_view layers_prefix(const Model& model) {
    for (const std::string_view prefix :
         {"model.layers.", "model.language_model.layers.", "language_model.model.layers.", "language_model.layers.",
          "backbone.layers.", "model.llm.layers.", "thinker.model.layers.", "language_model.backbone.layers.",
          "language_model.model.blocks."}) {
        const auto found = model.tensors_by_name.lower_bound(prefix);
        if (found != model.tensors_by_name.end() && found->first.starts_with(prefix)) return prefix;
    }
    return "layers.";
}

// Drops the name of the module that holds the block, which says nothing.
void add_if_in_block(const FileTensor& tensor, std::string_view name, const Architecture& architecture,
                     LayerTensors& block) {
    const bool own_norms = architecture.own_norms;
    const auto starts_with_any = [&](Names starts) {
        return std::ranges::any_of(starts, [&](const char* start) { return name.starts_with(start); });
    };
    const bool held =
        !own_norms && starts_with_any({"mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", "ffn.", "moe."});
    const bool beside =
        starts_with_any({"experts.", "router.", "gate.", "share_expert.", "shared_experts.", "shared_mlp."}) ||
        (own_norms && name.starts_with("pre_feedforward_layernorm_2."));
    if (held) name.remove_prefix(name.find('.') + 1);
    if (architecture.is_outside(name) || (architecture.routed_only && !name.starts_with("experts."))) return;
    if (held || (beside && block.prefix.empty()))
        block.prefix = tensor.name.substr(0, tensor.name.size() - name.size());
    if (held || beside) block.add(name, tensor);
}

bool has_experts(const LayerTensors& tensors) {
    return std::ranges::any_of(Names{"experts.", "router.", "gate.", "input_linear."},
                               [&](const char* start) { return tensors.any_starts_with(start); });
}

std::vector<LinearWeight> find_matrices(const QuantizationConfig& quantization, const Model& model,
                                        std::string_view name) {
    const FileTensor* plain = model.find(name);
    if (!name.ends_with(".weight") || (plain != nullptr && (TensorView(*plain).is_float() || plain->shape.size() < 2)))
        return {};
    const std::string_view stem = name.substr(0, name.rfind('.'));
    const std::string start = std::string(stem) + ".";
    LayerTensors tensors;
    for (auto at = model.tensors_by_name.lower_bound(start);
         at != model.tensors_by_name.end() && at->first.starts_with(start); ++at)
        tensors.add(at->first, *at->second);
    const LinearModule module(tensors, std::string(stem));
    if (!module.exists()) return {};
    LinearWeight matrix = read_linear(module, quantization);
    module.ignore("bias");
    // The scales of a quantized cache.
    module.ignore("k_scale");
    module.ignore("v_scale");
    tensors.finish("linear");
    return {std::move(matrix)};
}

}  // namespace

std::string text_prefix(const Config& config) {
    const bool flat = find_architecture(&Architecture::model_type, config.text("model_type").value_or("")) != nullptr;
    for (const char* prefix : {"text_config.", "llm_config.", "thinker_config.text_config."}) {
        if (!flat && config.any_starts_with(prefix)) return prefix;
    }
    return "";
}

void find_layers(const Config& config, Model& model) {
    const std::string_view prefix = layers_prefix(model);
    const Architecture* known = find_architecture(&Architecture::model_type, text_type(config));
    const Architecture architecture = known != nullptr ? *known : Architecture{};
    const auto quantization = std::make_shared<const QuantizationConfig>(config);
    std::map<size_t, LayerTensors> blocks;
    for (const FileTensor& tensor : model.tensors) {
        if (const auto name = split_name(tensor, prefix))
            add_if_in_block(tensor, name->rest, architecture, blocks[name->index]);
    }
    for (auto& [index, tensors] : blocks) {
        model.add_layer(index);
        if (!has_experts(tensors)) continue;
        model.set_reader(index, [&config, quantization, index = index, tensors = std::move(tensors)] {
            return MoeBlockReader(config, *quantization, static_cast<int64_t>(index), tensors).read();
        });
    }
    model.matrices = [quantization, &model](std::string_view name) {
        return find_matrices(*quantization, model, name);
    };
}

}  // namespace moeblas::impl::safetensors
