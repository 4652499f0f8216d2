#include "checkpoint/model.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "checkpoint/gguf/reader.hpp"
#include "checkpoint/safetensors/last_folder.hpp"
#include "checkpoint/safetensors/reader.hpp"
#include "os/parallel.hpp"

namespace moeblas::impl {

void Model::add_layer(size_t index) {
    layers.resize(index + 1);
    layers[index].info.kind = MOEBLAS_LAYER_DENSE;
}

void Model::set_reader(size_t index, std::function<MoeBlock()> reader) {
    ModelLayer& layer = layers[index];
    moeblas_model_layer_info& info = layer.info;
    info.kind = MOEBLAS_LAYER_MOE;
    layer.read = std::move(reader);
    layer.obstacle = obstacle;
    if (obstacle) return;
    try {
        const MoeBlock block = layer.read();
        for (const FileTensor* tensor : block.routed_tensors) tensor->expert_layer = static_cast<int64_t>(index);
        const ExpertWeights& experts = block.routed;
        info.experts = static_cast<int32_t>(experts.up.size());
        info.hidden = experts.up[0].columns;
        info.width = experts.up[0].rows;
        info.gate_type = experts.gate.empty() ? "" : experts.gate[0].format->name;
        info.up_type = experts.up[0].format->name;
        info.down_type = experts.down[0].format->name;
    } catch (const Error& error) {
        layer.obstacle = error;
    }
}

void Model::refuse_weights(std::string_view announcement) {
    obstacle.emplace(MOEBLAS_UNSUPPORTED,
                     fmt::format("the model's {}, and ignoring that would give wrong results", announcement));
}

void Model::require_unchanged() const {
    for (const MappedFile& file : files) file.require_unchanged();
}

bool Model::add(FileTensor tensor) {
    const FileTensor& added = tensors.emplace_back(std::move(tensor));
    return tensors_by_name.emplace(added.name, &added).second;
}

const FileTensor* Model::find(std::string_view tensor_name) const {
    const auto found = tensors_by_name.find(tensor_name);
    return found != tensors_by_name.end() ? found->second : nullptr;
}

const FileTensor& Model::tensor(std::string_view tensor_name) const {
    if (const FileTensor* found = find(tensor_name)) return *found;
    fail(MOEBLAS_INVALID_ARGUMENT, "the model has no tensor named {:?}", tensor_name);
}

void Model::read_values(std::string_view tensor_name, float* values, int64_t count) const {
    const std::vector<LinearWeight> parts = matrices(tensor_name);
    const TensorView stored(parts.empty() ? tensor(tensor_name) : parts[0].stored.tensor());
    const int64_t size = parts.empty() ? stored.size() : std::ssize(parts) * parts[0].rows * parts[0].columns;
    require(count == size, "count must be the {} values of {:?}, but is {}", size, tensor_name, count);
    if (parts.empty()) stored.read(values);
    for_each_index(std::ssize(parts), 0,
                   [&](int64_t index) { parts[index].decode(values + size / std::ssize(parts) * index); });
    forget_file_pages(stored.data(), stored.bytes());
}

std::string Model::moe_layers_text() const {
    const auto is_moe = [&](size_t index) {
        return index < layers.size() && layers[index].info.kind == MOEBLAS_LAYER_MOE;
    };
    std::vector<std::string> runs;
    for (size_t index = 0; index < layers.size(); ++index) {
        if (!is_moe(index)) continue;
        const size_t first = index;
        while (is_moe(index + 1)) ++index;
        runs.push_back(first == index ? fmt::format("{}", first) : fmt::format("{}-{}", first, index));
    }
    return runs.empty() ? "none" : fmt::format("{}", fmt::join(runs, ", "));
}

std::shared_ptr<const Model> open_model(const std::string& path) {
    if (safetensors::recognizes(path)) return safetensors::open_folder(path);
    auto model = std::make_shared<Model>();
    gguf::read(path, *model);
    return model;
}

}  // namespace moeblas::impl
