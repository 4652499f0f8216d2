#include "checkpoint/gguf_layers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <initializer_list>

#include "base/small_floats.hpp"
#include "formats/formats.hpp"

namespace moeblas::impl::gguf {
namespace {

constexpr int64_t kMostLayers = 1 << 12;

enum class Need { kNever, kOptional, kAlways };

// A file says little about its MoE block: the rest follows from its architecture's name.
struct Architecture {
    std::string_view name;
    moeblas_scoring scoring = MOEBLAS_SOFTMAX;
    bool renormalize = false;
    bool routing_keys = false;  // the file may override those two, and scale the weights
    Need selection_bias = Need::kNever;
    bool biases = false;  // on the router and every projection
    moeblas_activation activation = MOEBLAS_SILU;
    bool weight_on_input = false;
    Need shared = Need::kNever;
    bool shared_gate = false;
};

constexpr auto kArchitectures = std::to_array<Architecture>({
    {.name = "deepseek2", .routing_keys = true, .selection_bias = Need::kOptional, .shared = Need::kOptional},
    {.name = "glm4moe",
     .scoring = MOEBLAS_SIGMOID,
     .routing_keys = true,
     .selection_bias = Need::kAlways,
     .shared = Need::kOptional},
    // A softmax over the chosen logits is a softmax over all of them, renormalized.
    {.name = "gpt-oss", .renormalize = true, .biases = true, .activation = MOEBLAS_SWIGLU_OAI},
    {.name = "granitemoe", .renormalize = true, .shared = Need::kOptional},
    {.name = "llama", .renormalize = true},
    {.name = "llama4", .scoring = MOEBLAS_SIGMOID, .weight_on_input = true, .shared = Need::kAlways},
    {.name = "olmoe"},
    {.name = "qwen2moe", .shared = Need::kAlways, .shared_gate = true},
    {.name = "qwen3moe", .renormalize = true},
});

const Architecture& find_architecture(std::string_view name) {
    if (name.empty()) fail(MOEBLAS_BAD_FILE, "the file has no general.architecture key, so its router is unknown");
    std::vector<std::string_view> known;
    for (const Architecture& architecture : kArchitectures) {
        if (architecture.name == name) return architecture;
        known.push_back(architecture.name);
    }
    fail(MOEBLAS_UNSUPPORTED, "architecture {:?} is not supported (these are: {})", name, fmt::join(known, ", "));
}

// A layer's feed-forward tensors, by their names after "blk.N.".
using BlockTensors = std::map<std::string_view, const StoredTensor*>;

const StoredTensor* find_in(const BlockTensors& tensors, std::string_view name) {
    const auto found = tensors.find(name);
    return found != tensors.end() ? found->second : nullptr;
}

bool is_feed_forward(std::string_view name) {
    return (name.starts_with("ffn_") && !name.starts_with("ffn_norm.")) || name.starts_with("exp_probs_b");
}

bool has_experts(const BlockTensors& tensors) {
    return std::any_of(tensors.begin(), tensors.end(), [](const auto& entry) {
        return entry.first.starts_with("ffn_gate_inp.") || entry.first.find("_exps.") != std::string_view::npos;
    });
}

void describe_experts(const BlockTensors& tensors, moeblas_model_layer_info& info) {
    const auto type_of = [&](std::string_view name) {
        const StoredTensor* tensor = find_in(tensors, name);
        if (tensor == nullptr) tensor = find_in(tensors, "ffn_gate_up_exps.weight");
        return tensor != nullptr ? tensor->type_name.c_str() : "";
    };
    info.gate_type = type_of("ffn_gate_exps.weight");
    info.up_type = type_of("ffn_up_exps.weight");
    const StoredTensor* down = find_in(tensors, "ffn_down_exps.weight");
    if (down == nullptr) return;
    info.down_type = down->type_name.c_str();
    if (down->shape.size() != 3) return;
    info.experts = static_cast<int32_t>(std::min<int64_t>(down->shape[0], INT32_MAX));
    info.hidden = down->shape[1];
    info.width = down->shape[2];
}

// Builds one layer's recipe. It crosses off each tensor that it takes, and refuses a block with any left over.
class BlockReader {
public:
    BlockReader(const Metadata& metadata, Model& model, size_t index, BlockTensors tensors)
        : metadata_(metadata),
          model_(model),
          architecture_(find_architecture(model.architecture)),
          index_(index),
          left_(std::move(tensors)) {}

    moeblas_layer_desc read() {
        if (left_.contains("ffn_down.0.weight")) {
            fail(MOEBLAS_UNSUPPORTED, "its experts are separate tensors, an obsolete form: convert the model again");
        }
        const moeblas_model_layer_info& sizes = model_.layers[index_].info;
        const StoredTensor& down = peek("ffn_down_exps.weight");
        if (down.shape.size() != 3) refuse_shape(down, "[experts, hidden, width]");
        const int64_t experts = sizes.experts;
        hidden_ = sizes.hidden;
        agree("expert_count", experts);
        agree("embedding_length", hidden_);

        moeblas_layer_desc desc{.struct_size = sizeof(desc), .weight_on_input = architecture_.weight_on_input};
        desc.experts = read_experts("exps", experts, sizes.width);
        desc.routing = model_.parts.keep(read_routing(experts));
        desc.router = model_.parts.keep(take("ffn_gate_inp.weight", {experts, hidden_}));
        if (architecture_.biases) desc.router_bias = take_floats("ffn_gate_inp.bias", {experts});
        if (wanted(architecture_.selection_bias, left_.contains("exp_probs_b.bias"))) {
            desc.selection_bias = take_floats("exp_probs_b.bias", {experts});
        }
        if (wanted(architecture_.shared, shared_expert_announced())) {
            const StoredTensor& shared_down = peek("ffn_down_shexp.weight");
            desc.shared = read_experts("shexp", 1, shared_down.as_weights().columns);
            if (architecture_.shared_gate)
                desc.shared_gate = model_.parts.keep(take("ffn_gate_inp_shexp.weight", {hidden_}));
        }
        if (!left_.empty()) {
            fail(MOEBLAS_UNSUPPORTED,
                 "tensor {:?} has no place in a {} block, and ignoring it would give wrong results",
                 left_.begin()->second->name, architecture_.name);
        }
        return desc;
    }

private:
    using Shape = std::initializer_list<int64_t>;

    static bool wanted(Need need, bool present) {
        return need == Need::kAlways || (need == Need::kOptional && present);
    }

    [[noreturn]] static void refuse_shape(const StoredTensor& tensor, const std::string& expected) {
        fail(MOEBLAS_BAD_FILE, "tensor {:?} has shape [{}], where {} was expected", tensor.name,
             fmt::join(tensor.shape, ", "), expected);
    }

    std::string key(std::string_view name) const { return fmt::format("{}.{}", architecture_.name, name); }
    int64_t integer(std::string_view name, int64_t otherwise) const {
        return metadata_.integer(key(name)).value_or(otherwise);
    }

    void agree(std::string_view name, int64_t from_tensors) const {
        if (const int64_t stated = integer(name, from_tensors); stated != from_tensors) {
            fail(MOEBLAS_BAD_FILE, "{} is {}, but the experts' tensors have {}", key(name), stated, from_tensors);
        }
    }

    const StoredTensor& peek(std::string_view name) const {
        const StoredTensor* tensor = find_in(left_, name);
        if (tensor == nullptr) fail(MOEBLAS_BAD_FILE, "tensor \"blk.{}.{}\" is missing", index_, name);
        return *tensor;
    }

    // Leading axes of length 1 do not count.
    moeblas_tensor take(std::string_view name, Shape shape) {
        const StoredTensor& tensor = peek(name);
        const auto longer = [](int64_t length) { return length != 1; };
        const auto* first = std::find_if(shape.begin(), shape.end(), longer);
        if (!std::equal(first, shape.end(), std::find_if(tensor.shape.begin(), tensor.shape.end(), longer),
                        tensor.shape.end())) {
            refuse_shape(tensor, fmt::format("[{}]", fmt::join(first, shape.end(), ", ")));
        }
        left_.erase(name);
        return tensor.as_weights();
    }

    const float* take_floats(std::string_view name, Shape shape) {
        const StoredTensor& stored = peek(name);
        const moeblas_tensor tensor = take(name, shape);
        if (tensor.type != MOEBLAS_F32 && tensor.type != MOEBLAS_F16 && tensor.type != MOEBLAS_BF16) {
            fail(MOEBLAS_UNSUPPORTED, "tensor {:?} has type {}, where floats were expected", stored.name,
                 stored.type_name);
        }
        if (tensor.type == MOEBLAS_F32 && reinterpret_cast<uintptr_t>(tensor.data) % alignof(float) == 0) {
            return static_cast<const float*>(tensor.data);
        }
        std::vector<float> values(tensor.rows * tensor.columns);
        if (tensor.type == MOEBLAS_F32) {
            std::memcpy(values.data(), tensor.data, values.size() * sizeof(float));
        } else {
            std::vector<uint16_t> narrow(values.size());
            std::memcpy(narrow.data(), tensor.data, narrow.size() * sizeof(uint16_t));
            std::transform(narrow.begin(), narrow.end(), values.begin(),
                           tensor.type == MOEBLAS_F16 ? f16_to_float : bf16_to_float);
        }
        return model_.parts.keep(std::move(values))->data();
    }

    const moeblas_experts* read_experts(std::string_view group, int64_t count, int64_t width) {
        const auto name = [&](const char* projection, const char* kind) {
            return fmt::format("ffn_{}_{}.{}", projection, group, kind);
        };
        moeblas_tensor gate{};
        moeblas_tensor up{};
        if (left_.contains(name("gate_up", "weight"))) {
            // Each expert has all its gate rows, then all its up rows.
            gate = take(name("gate_up", "weight"), {count, 2 * width, hidden_});
            const int64_t half_bytes = width * find_format(gate.type)->row_bytes(hidden_);
            gate.rows = width;
            gate.expert_stride = 2 * half_bytes;
            up = gate;
            up.data = static_cast<const char*>(gate.data) + half_bytes;
        } else {
            gate = take(name("gate", "weight"), {count, width, hidden_});
            up = take(name("up", "weight"), {count, width, hidden_});
        }
        moeblas_experts experts{.struct_size = sizeof(experts),
                                .gate = model_.parts.keep(gate),
                                .up = model_.parts.keep(up),
                                .down = model_.parts.keep(take(name("down", "weight"), {count, hidden_, width})),
                                .activation = architecture_.activation};
        if (architecture_.biases) {
            experts.gate_bias = take_floats(name("gate", "bias"), {count, width});
            experts.up_bias = take_floats(name("up", "bias"), {count, width});
            experts.down_bias = take_floats(name("down", "bias"), {count, hidden_});
        }
        return model_.parts.keep(experts);
    }

    bool shared_expert_announced() const {
        return left_.contains("ffn_down_shexp.weight") || integer("expert_shared_count", 0) > 0 ||
               integer("expert_shared_feed_forward_length", 0) > 0;
    }

    // The first files of GLM-4.7-Flash lack the key that says "sigmoid". llama.cpp knows them by these sizes.
    bool is_early_glm_flash() const {
        const int64_t layers = integer("block_count", 0);
        const int64_t vocabulary = metadata_.array_length("tokenizer.ggml.tokens").value_or(integer("vocab_size", 0));
        return (layers == 47 || layers == 48) && vocabulary == 154880;
    }

    void read_routing_keys(moeblas_route_desc& routing) const {
        const int64_t function = integer("expert_gating_func", 0);
        if (function < 0 || function > 2) {
            fail(MOEBLAS_UNSUPPORTED, "{} is {}, where 1 (softmax) or 2 (sigmoid) was expected",
                 key("expert_gating_func"), function);
        }
        if (function == 1) routing.scoring = MOEBLAS_SOFTMAX;
        if (function == 2 || (function == 0 && is_early_glm_flash())) routing.scoring = MOEBLAS_SIGMOID;
        routing.renormalize = integer("expert_weights_norm", routing.renormalize) != 0;
        routing.scale = static_cast<float>(metadata_.number(key("expert_weights_scale")).value_or(0));
        if (!std::isfinite(routing.scale))
            fail(MOEBLAS_BAD_FILE, "{} is {}", key("expert_weights_scale"), routing.scale);
    }

    int32_t count_up_to(std::string_view name, int64_t most) const {
        const std::optional<int64_t> count = metadata_.integer(key(name));
        if (!count) fail(MOEBLAS_BAD_FILE, "metadata key {} is missing", key(name));
        if (*count < 1 || *count > most)
            fail(MOEBLAS_BAD_FILE, "{} is {}, where 1 to {} was expected", key(name), *count, most);
        return static_cast<int32_t>(*count);
    }

    moeblas_route_desc read_routing(int64_t experts) const {
        if (experts > MOEBLAS_MAX_EXPERTS) {
            fail(MOEBLAS_UNSUPPORTED, "it has {} experts, and the limit is {}", experts, +MOEBLAS_MAX_EXPERTS);
        }
        moeblas_route_desc routing{.struct_size = sizeof(routing),
                                   .experts = static_cast<int32_t>(experts),
                                   .scoring = architecture_.scoring,
                                   .renormalize = architecture_.renormalize};
        if (architecture_.routing_keys) read_routing_keys(routing);
        int64_t candidates = experts;
        if (integer("expert_group_count", 0) > 1) {
            routing.groups = count_up_to("expert_group_count", experts / 2);
            if (experts % routing.groups != 0) {
                fail(MOEBLAS_BAD_FILE, "{} is {}, which does not divide {} experts", key("expert_group_count"),
                     routing.groups, experts);
            }
            routing.groups_used = count_up_to("expert_group_used_count", routing.groups);
            candidates = experts / routing.groups * routing.groups_used;
        }
        routing.top_k = count_up_to("expert_used_count", std::min<int64_t>(candidates, MOEBLAS_MAX_TOP_K));
        return routing;
    }

    const Metadata& metadata_;
    Model& model_;
    const Architecture& architecture_;
    size_t index_;
    BlockTensors left_;
    int64_t hidden_ = 0;
};

}  // namespace

void find_layers(const Metadata& metadata, Model& model) {
    // Tensors decide which layers there are, since a layer cut out of a model may keep the model's block_count.
    std::vector<std::optional<BlockTensors>> blocks;
    for (const StoredTensor& tensor : model.tensors) {
        constexpr std::string_view kPrefix = "blk.";
        if (!tensor.name.starts_with(kPrefix)) continue;
        uint64_t index = 0;
        const auto [dot, error] =
            std::from_chars(&tensor.name[kPrefix.size()], &tensor.name[tensor.name.size()], index);
        if (error != std::errc() || *dot != '.') continue;
        if (index >= kMostLayers)
            fail(MOEBLAS_BAD_FILE, "tensor {:?} is past the limit of {} layers", tensor.name, kMostLayers);
        if (index >= blocks.size()) blocks.resize(index + 1);
        if (!blocks[index]) blocks[index].emplace();
        if (is_feed_forward(dot + 1)) blocks[index]->emplace(dot + 1, &tensor);
    }

    model.layers.resize(blocks.size());
    for (size_t index = 0; index < blocks.size(); ++index) {
        if (!blocks[index]) continue;
        ModelLayer& layer = model.layers[index];
        layer.info.kind = has_experts(*blocks[index]) ? MOEBLAS_LAYER_MOE : MOEBLAS_LAYER_DENSE;
        if (layer.info.kind != MOEBLAS_LAYER_MOE) continue;
        describe_experts(*blocks[index], layer.info);
        try {
            layer.recipe = BlockReader(metadata, model, index, *blocks[index]).read();
        } catch (const Error& error) {
            layer.obstacle = error;
        }
    }
}

}  // namespace moeblas::impl::gguf
