// `moeblas inspect`.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "moeblas/model.hpp"
#include "target.hpp"
#include "text.hpp"

namespace moeblas::cli {
namespace {

// By moeblas_scoring and by moeblas_activation.
constexpr std::array kScorings = {"softmax", "sigmoid", "sqrt-softplus", "softmax", "sigmoid"};
constexpr std::array kActivations = {"identity",
                                     "SiLU",
                                     "GELU",
                                     "GELU (tanh)",
                                     "ReLU",
                                     "squared ReLU",
                                     "SiLU with a clamp before",
                                     "SiLU with a clamp after",
                                     "gpt-oss's clamped SiLU",
                                     "SiTU"};

std::string field(std::string_view name, std::string_view value) { return fmt::format("\n  {:<15}{}", name, value); }

std::string types_text(std::string_view gate, std::string_view up, std::string_view down) {
    std::vector<std::string> present;
    for (const auto& [name, type] : {std::pair("gate", gate), {"up", up}, {"down", down}}) {
        if (!type.empty()) present.push_back(fmt::format("{} {}", name, type));
    }
    return fmt::format("{}", fmt::join(present, ", "));
}

std::string_view type_name(const moeblas_tensor* tensor) {
    return tensor != nullptr ? describe_type(tensor->type).name : "";
}

std::string router_text(const moeblas_layer_desc& block) {
    const moeblas_route_desc& routing = *block.routing;
    if (block.router == nullptr && block.hash_router == nullptr)
        return fmt::format("top {}, in a way of its own: `run` needs --ids, and runs only the routed experts",
                           routing.top_k);
    std::string text = fmt::format("top {} by {}", routing.top_k, kScorings.at(routing.scoring));
    if (block.hash_router != nullptr)
        text = fmt::format("{} by the token's id, weighted by {}", routing.top_k, kScorings.at(routing.scoring));
    if (block.router_bias != nullptr) text += " of biased logits";
    if (block.selection_bias != nullptr) text += " plus a selection bias";
    if (routing.scoring == MOEBLAS_SIGMOID_LOGIT_BIAS) text += " on the logits";
    if (routing.groups > 1) text += fmt::format(", from {} of {} groups", routing.groups_used, routing.groups);
    if (routing.groups > 1 && routing.scoring == MOEBLAS_SOFTMAX_GROUP_MAX) text += " by their best expert";
    if (routing.renormalize != 0) text += ", renormalized";
    if (routing.scale != 0 && routing.scale != 1) text += fmt::format(", times {}", routing.scale);
    if (block.expert_scale != nullptr) text += ", times a scale for each expert";
    if (block.weight_on_input != 0) text += ", weighting the experts' input";
    return text;
}

std::string recipe_text(const moeblas_layer_desc& block) {
    std::string text = field("activation", fmt::format("{}, {}{}", kActivations.at(block.experts->activation),
                                                       block.experts->gate != nullptr ? "gated" : "ungated",
                                                       block.experts->up_bias != nullptr ? ", with biases" : ""));
    if (block.experts->limit != 0) text += fmt::format(", limit {}", block.experts->limit);
    if (block.latent_down != nullptr)
        text += field("latent", fmt::format("projected from and to a hidden size of {}", block.latent_down->columns));
    text += field("router", router_text(block));
    if (const moeblas_experts* shared = block.shared) {
        text += field("shared expert",
                      fmt::format("width {}, {}{}", shared->up->rows,
                                  types_text(type_name(shared->gate), type_name(shared->up), type_name(shared->down)),
                                  block.shared_gate != nullptr ? ", behind a sigmoid gate" : ""));
    }
    return text;
}

// Says nothing of the layer's index, so that layers which are alike read alike.
std::string layer_text(const Model& model, int32_t index) {
    const moeblas_model_layer_info layer = model.layer_at(index);
    if (layer.kind != MOEBLAS_LAYER_MOE)
        return layer.kind == MOEBLAS_LAYER_DENSE ? "dense, no experts" : "not in the file";
    std::string text = "can run";
    if (layer.obstacle != nullptr) {
        text = "cannot run: " + printable(layer.obstacle);
        for (const char* start : {"blk.", "layers."}) {
            const std::string own = fmt::format("{}{}.", start, index);
            for (size_t at = 0; (at = text.find(own)) != std::string::npos;)
                text.replace(at, own.size(), fmt::format("{}N.", start));
        }
    }
    if (layer.experts != 0) {
        text += field("experts", fmt::format("{}, hidden size {}, width {}", layer.experts, layer.hidden, layer.width));
        text += field("types", types_text(layer.gate_type, layer.up_type, layer.down_type));
    }
    return layer.obstacle == nullptr ? text + recipe_text(model.load(index, {.outline = 1}).desc()) : text;
}

// "layer 3", or "layers 0-5, 8".
std::string layers_text(const std::vector<int32_t>& indices) {
    std::vector<std::string> runs;
    for (size_t at = 0; at < indices.size(); ++at) {
        const int32_t first = indices[at];
        while (at + 1 < indices.size() && indices[at + 1] == indices[at] + 1) ++at;
        runs.push_back(first == indices[at] ? fmt::format("{}", first) : fmt::format("{}-{}", first, indices[at]));
    }
    return fmt::format("{} {}", indices.size() == 1 ? "layer" : "layers", fmt::join(runs, ", "));
}

void print_layers(const Model& model) {
    std::vector<std::pair<std::string, std::vector<int32_t>>> groups;
    for (int32_t index = 0; index < model.info().layers; ++index) {
        const std::string text = layer_text(model, index);
        auto group = std::find_if(groups.begin(), groups.end(), [&](const auto& other) { return other.first == text; });
        if (group == groups.end()) group = groups.insert(group, {text, {}});
        group->second.push_back(index);
    }
    for (const auto& [text, indices] : groups) print_line(fmt::format("\n{}: {}", layers_text(indices), text));
}

void print_tensors(const Model& model) {
    print_line(fmt::format("\n{:<44}{:<9}{}", "tensor", "type", "shape"));
    for (int64_t index = 0; index < model.info().tensors; ++index) {
        const moeblas_model_tensor_info tensor = model.tensor_at(index);
        print_line(fmt::format("{:<43} {:<8} {}", printable(tensor.name), tensor.type,
                               shape_text({tensor.shape, static_cast<size_t>(tensor.rank)})));
    }
}

}  // namespace

void inspect(const InspectOptions& options, const DeviceOptions& on) {
    const Model model(options.file);
    const Target target(on);  // nothing can run on a device that is missing
    const moeblas_model_info info = model.info();
    std::string text = printable(options.file);
    if (*info.name != '\0') text += field("name", printable(info.name));
    text += field("architecture", *info.architecture != '\0' ? printable(info.architecture) : "not given");
    text += field("contents", fmt::format("{} tensors, {} of {}{}", info.tensors, size_text(info.bytes), info.format,
                                          info.files > 1 ? fmt::format(" in {} files", info.files) : ""));
    print_line(text);
    print_layers(model);
    if (options.tensors || info.layers == 0) print_tensors(model);
}

}  // namespace moeblas::cli
