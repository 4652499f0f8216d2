// Finds each layer's MoE block among a GGUF model's tensors, as llama.cpp builds it.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "checkpoint/gguf/reader.hpp"
#include "checkpoint/recipe/architectures.hpp"

namespace moeblas::impl::gguf {
namespace {

const Architecture& architecture_of(std::string_view name) {
    if (name.empty()) fail(MOEBLAS_BAD_FILE, "the file has no general.architecture key, so its router is unknown");
    return require_architecture(&Architecture::gguf, name);
}

// Of a tensor's name after "blk.N.".
bool is_in_block(std::string_view name, const Architecture& architecture) {
    if (architecture.is_outside(name)) return false;
    if (architecture.routed_only) return name.starts_with("ffn_") && name.find("_exps.") != std::string_view::npos;
    if (architecture.own_norms)
        return name.starts_with("ffn_gate_inp.") || name.find("_exps.") != std::string_view::npos ||
               name.starts_with("pre_ffw_norm_2.");
    return (name.starts_with("ffn_") && !name.starts_with("ffn_norm.")) || name.starts_with("exp_probs_b");
}

bool has_experts(const LayerTensors& tensors) {
    return std::ranges::any_of(
        std::array{"ffn_gate_inp.", "ffn_gate_exps.", "ffn_gate_up_exps.", "ffn_up_exps.", "ffn_down_exps."},
        [&](const char* start) { return tensors.any_starts_with(start); });
}

// What can be told even of a block that cannot run.
void describe_experts(const LayerTensors& tensors, moeblas_model_layer_info& info) {
    const auto type_of = [&](std::string_view name) {
        const FileTensor* tensor = tensors.peek(name);
        if (tensor == nullptr) tensor = tensors.peek("ffn_gate_up_exps.weight");
        return tensor != nullptr ? tensor->type_name.c_str() : "";
    };
    info.gate_type = type_of("ffn_gate_exps.weight");
    info.up_type = type_of("ffn_up_exps.weight");
    const FileTensor* down = tensors.peek("ffn_down_exps.weight");
    if (down == nullptr) return;
    info.down_type = down->type_name.c_str();
    if (down->shape.size() != 3) return;
    info.experts = static_cast<int32_t>(std::min<int64_t>(down->shape[0], INT32_MAX));
    info.hidden = down->shape[1];
    info.width = down->shape[2];
}

// The matrices of a tensor, each with its value of `scales`.
std::vector<LinearWeight> split_stack(const TensorView& all, int64_t count, int64_t rows, int64_t columns,
                                      const std::optional<TensorView>& scales) {
    std::vector<LinearWeight> matrices;
    for (int64_t expert = 0; expert < count; ++expert) {
        LinearWeight& matrix =
            matrices.emplace_back(LinearWeight::as_stored(count > 1 ? all.part(expert, count) : all, rows, columns));
        if (scales) matrix.scale = count > 1 ? scales->part(expert, count) : scales;
    }
    return matrices;
}

// A model's keys as one layer has them: an array stands for that layer's element.
class LayerKeys final : public Keys {
public:
    LayerKeys(const Keys& all, int64_t index) : all_(all), index_(index) {}

    std::optional<Value> find(std::string_view key) const override {
        const std::optional<double> value = all_.of_layer(key, index_);
        return value ? std::optional<Value>(*value) : std::nullopt;
    }
    std::vector<Value> elements(std::string_view key, int64_t count) const override {
        return all_.elements(key, count);
    }

private:
    const Keys& all_;
    int64_t index_;
};

class MoeBlockReader {
public:
    MoeBlockReader(const Metadata& metadata, std::string_view architecture, int64_t index, LayerTensors tensors)
        : metadata_(metadata),
          architecture_(architecture_of(architecture)),
          index_(index),
          tensors_(std::move(tensors)) {}

    MoeBlock read() {
        if (tensors_.contains("ffn_down.0.weight")) {
            fail(MOEBLAS_UNSUPPORTED, "its experts are separate tensors, an obsolete form: convert the model again");
        }
        const std::span sizes = tensors_.take("ffn_down_exps.weight").of_rank(3, "experts, hidden, width").shape();
        const int64_t experts = sizes[0];
        hidden_ = sizes[1];
        if (!architecture_.gguf_keys.experts_by_layer || experts > integer("expert_count", 0))
            metadata_.require_agreement(key("expert_count"), experts);
        const bool latent = wanted(architecture_.latent, tensors_.contains("ffn_latent_down.weight"));
        if (!latent && !architecture_.routed_only) metadata_.require_agreement(key("embedding_length"), hidden_);

        MoeBlock block{.routing = read_routing(experts), .weight_on_input = architecture_.weight_on_input};
        block.routed = read_experts("_exps", experts, sizes[2]);
        block.routed_tensors = tensors_.taken();
        read_limits(block.routed);
        if (latent) read_latent(block);
        if (!architecture_.routed_only) read_router(block);
        if (wanted(architecture_.shared, shared_expert_announced())) read_shared(block);
        if (architecture_.shared_gate)
            block.shared_gate =
                LinearWeight::as_stored(tensors_.take("ffn_gate_inp_shexp.weight").of_shape({hidden_}), 1, hidden_);
        block.tensors = tensors_.finish(architecture_.gguf);
        return block;
    }

private:
    std::string key(std::string_view name) const { return fmt::format("{}.{}", architecture_.gguf, name); }
    int64_t integer(std::string_view name, int64_t otherwise) const {
        return metadata_.integer(key(name)).value_or(otherwise);
    }

    // Until here, `hidden_` is the latent size.
    void read_latent(MoeBlock& block) {
        const int64_t latent = hidden_;
        hidden_ = tensors_.take("ffn_latent_down.weight").tensor().as_weights().columns;
        metadata_.require_agreement(key("embedding_length"), hidden_);
        block.latent = {read_projection("ffn_latent_down", 1, latent, hidden_)[0],
                        read_projection("ffn_latent_up", 1, hidden_, latent)[0]};
        block.latent->down.require_sizes(latent, hidden_);
        block.latent->up.require_sizes(hidden_, latent);
    }

    void read_shared(MoeBlock& block) {
        const std::string group = architecture_.shared_is_dense ? "" : "_shexp";
        ExpertWeights& shared = block.shared.emplace(
            read_experts(group, 1, tensors_.take("ffn_down" + group + ".weight").tensor().as_weights().columns));
        shared.limit = block.routed.limit;
        shared.alpha = block.routed.alpha;
        if (architecture_.shared_is_unclamped) {
            shared.limit = 0;
        } else if (clamps()) {
            shared.limit =
                read_limit("swiglu_clamp_shexp", shared.activation == MOEBLAS_SILU_CLAMP_BEFORE ? shared.limit : 0);
        }
        block.scale_output(architecture_.scale_with_shared);
    }

    void read_router(MoeBlock& block) {
        const int64_t experts = block.routing.experts;
        const TensorView router = tensors_.take("ffn_gate_inp.weight").of_shape({experts, hidden_});
        block.router = LinearWeight::as_stored(router, experts, hidden_);
        block.router->require_sizes(experts, hidden_);
        if (architecture_.hashed_layers && tensors_.contains("ffn_gate_tid2eid.weight"))
            return block.set_token_experts(tensors_.take("ffn_gate_tid2eid.weight"));
        if (architecture_.biases) block.router_bias = tensors_.take_floats("ffn_gate_inp.bias", {experts});
        const char* bias = tensors_.contains("exp_probs_b") ? "exp_probs_b" : "exp_probs_b.bias";
        if (wanted(architecture_.selection_bias, tensors_.contains(bias)))
            block.selection_bias = tensors_.take_floats(bias, {experts});
        if (architecture_.own_norms) {
            block.norms = {tensors_.take_floats("ffn_gate_inp.scale", {hidden_}),
                           tensors_.take_floats("pre_ffw_norm_2.weight", {hidden_})};
        }
    }

    std::vector<LinearWeight> read_projection(const std::string& stem, int64_t count, int64_t rows, int64_t columns) {
        const TensorView all =
            count > 1
                ? tensors_.take(stem + ".weight").of_shape({count, rows, columns}).of_rank(3, "experts, rows, columns")
                : tensors_.take(stem + ".weight").of_shape({rows, columns});
        if (all.shape().empty() || all.shape().back() != columns)
            all.refuse_shape(fmt::format("{}, {}", rows, columns));
        // NVFP4's tensor scales, and Gemma's scale for each expert. The input's is for rounding activations to FP4.
        std::optional<TensorView> scales;
        if (tensors_.contains(stem + ".scale")) scales = tensors_.take_floats(stem + ".scale", {count});
        tensors_.take_if_there(stem + ".input_scale");
        std::vector<LinearWeight> matrices = split_stack(all, count, rows, columns, scales);
        for (int64_t expert = 0; architecture_.biases && expert < count; ++expert) {
            const TensorView biases = tensors_.take_floats(stem + ".bias", {count, rows});
            matrices[expert].bias = count > 1 ? biases.part(expert, count) : biases;
        }
        return matrices;
    }

    ExpertWeights read_experts(std::string_view group, int64_t count, int64_t width) {
        const auto stem = [&](const char* projection) { return fmt::format("ffn_{}{}", projection, group); };
        ExpertWeights experts{.activation = architecture_.activation};
        // Granite's shared expert may have both under the name of up.
        const FileTensor* up = tensors_.peek(stem("up") + ".weight");
        const bool up_is_both = up != nullptr && up->shape == std::vector{2 * width, hidden_} &&
                                !tensors_.contains(stem("gate") + ".weight");
        if (architecture_.gated && (up_is_both || tensors_.contains(stem("gate_up") + ".weight"))) {
            for (const LinearWeight& both :
                 read_projection(stem(up_is_both ? "up" : "gate_up"), count, 2 * width, hidden_)) {
                experts.gate.push_back(both.half(0, false));
                experts.up.push_back(both.half(1, false));
            }
        } else {
            if (architecture_.gated) experts.gate = read_projection(stem("gate"), count, width, hidden_);
            experts.up = read_projection(stem("up"), count, width, hidden_);
        }
        experts.down = read_projection(stem("down"), count, hidden_, width);
        experts.check(hidden_);
        return experts;
    }

    bool clamps() const {
        return architecture_.activation == MOEBLAS_SILU_CLAMP_BEFORE ||
               architecture_.activation == MOEBLAS_SILU_CLAMP_AFTER;
    }

    void read_limits(ExpertWeights& routed) const {
        if (clamps()) routed.limit = read_limit("swiglu_clamp_exp", 0);
        if (routed.activation != MOEBLAS_SITU) return;
        // llama.cpp has no defaults for these.
        routed.limit = read_limit("activation.situ_beta", NAN);
        routed.alpha = read_limit("activation.situ_linear_beta", NAN);
    }

    float read_limit(const char* name, float otherwise) const {
        return finite_number(key(name), metadata_.of_layer(key(name), index_).value_or(otherwise), 0);
    }

    bool shared_expert_announced() const {
        if (architecture_.shared_is_dense) return tensors_.contains("ffn_up.weight");
        return tensors_.contains("ffn_down_shexp.weight") || integer("expert_shared_count", 0) > 0 ||
               integer("expert_shared_feed_forward_length", 0) > 0;
    }

    // The first files of GLM-4.7-Flash lack the key that says "sigmoid". llama.cpp knows them by these sizes.
    bool is_early_glm_flash() const {
        const int64_t layers = integer("block_count", 0);
        const Keys::Value tokens = metadata_.find("tokenizer.ggml.tokens").value_or(Keys::Null{});
        const auto* vocabulary = std::get_if<Keys::List>(&tokens);
        return (layers == 47 || layers == 48) && (vocabulary ? vocabulary->length : integer("vocab_size", 0)) == 154880;
    }

    void read_scoring(moeblas_route_desc& routing) const {
        const int64_t function = integer("expert_gating_func", 0);
        if (function < 0 || function == 3 || function > 4) {
            fail(MOEBLAS_UNSUPPORTED, "{} is {}, where 1 (softmax), 2 (sigmoid) or 4 (sqrt-softplus) was expected",
                 key("expert_gating_func"), function);
        }
        if (routing.scoring == MOEBLAS_SIGMOID_LOGIT_BIAS) {
            if (function == 0 || function == 2) return;
            fail(MOEBLAS_UNSUPPORTED, "{} is {}, where 2 (sigmoid) was expected", key("expert_gating_func"), function);
        }
        if (function == 1) routing.scoring = MOEBLAS_SOFTMAX;
        if (function == 2 || (function == 0 && is_early_glm_flash())) routing.scoring = MOEBLAS_SIGMOID;
        if (function == 4) routing.scoring = MOEBLAS_SQRT_SOFTPLUS;
    }

    moeblas_route_desc read_routing(int64_t experts) const {
        moeblas_route_desc routing{.scoring = architecture_.scoring, .renormalize = architecture_.renormalize};
        if (architecture_.gguf_keys.scoring) read_scoring(routing);
        if (const std::optional<bool> usual = architecture_.gguf_keys.renormalize)
            routing.renormalize = integer("expert_weights_norm", *usual ? 1 : 0) != 0;
        if (architecture_.gguf_keys.scale) {
            const std::string scale = key("expert_weights_scale");
            routing.scale =
                finite_number(scale, metadata_.number(scale).value_or(0), std::numeric_limits<float>::lowest());
        }
        read_top_k(LayerKeys(metadata_, index_),
                   {key("expert_used_count"), key("expert_group_count"), key("expert_group_used_count")}, experts,
                   routing);
        // llama.cpp ranks Llama 4's experts by their logits, which matters only to groups.
        if (architecture_.weight_on_input && routing.groups > 1) routing.scoring = MOEBLAS_SIGMOID_LOGIT_BIAS;
        return routing;
    }

    const Metadata& metadata_;
    const Architecture& architecture_;
    int64_t index_;
    LayerTensors tensors_;
    int64_t hidden_ = 0;
};

std::vector<LinearWeight> find_matrices(const Model& model, std::string_view name) {
    const FileTensor& tensor = model.tensor(name);
    const Format* format = find_format(tensor.type);
    // As in llama.cpp, NAME.scale multiplies NAME.weight. Beside a router, it is the weight of Gemma's norm.
    const std::string stem(name.substr(0, name.rfind('.')));
    const FileTensor* beside =
        name.ends_with(".weight") && !stem.ends_with(".ffn_gate_inp") ? model.find(stem + ".scale") : nullptr;
    if (format == nullptr || (format->layout.is_float() && beside == nullptr)) return {};
    const moeblas_tensor sizes = tensor.as_weights();
    std::optional<TensorView> scales;
    if (beside != nullptr) scales = TensorView(*beside).of_shape({sizes.experts}).of_floats();
    return split_stack(TensorView(tensor), sizes.experts, sizes.rows, sizes.columns, scales);
}

}  // namespace

void find_layers(const Metadata& metadata, Model& model) {
    // Tensors decide which layers there are, since a layer cut out of a model may keep the model's block_count.
    std::map<size_t, LayerTensors> blocks;
    const Architecture* known = find_architecture(&Architecture::gguf, model.architecture);
    const Architecture architecture = known != nullptr ? *known : Architecture{};
    for (const FileTensor& tensor : model.tensors) {
        const std::optional<LayerName> name = split_name(tensor, "blk.");
        if (!name) continue;
        LayerTensors& block = blocks[name->index];
        if (is_in_block(name->rest, architecture)) block.add(name->rest, tensor);
    }
    for (auto& [index, tensors] : blocks) {
        model.add_layer(index);
        if (!has_experts(tensors)) continue;
        tensors.prefix = fmt::format("blk.{}.", index);
        describe_experts(tensors, model.layers[index].info);
        model.set_reader(index, [&metadata, &model, index = index, tensors = std::move(tensors)] {
            return MoeBlockReader(metadata, model.architecture, static_cast<int64_t>(index), tensors).read();
        });
    }
    model.matrices = [&model](std::string_view name) { return find_matrices(model, name); };
}

}  // namespace moeblas::impl::gguf
