#include "checkpoint/model.hpp"

#include <fmt/format.h>

#include "checkpoint/gguf.hpp"
#include "checkpoint/gguf_layers.hpp"
#include "formats/formats.hpp"

namespace moeblas::impl {

moeblas_tensor StoredTensor::as_weights() const {
    if (data == nullptr || find_format(type) == nullptr) {
        fail(MOEBLAS_UNSUPPORTED, "tensor {:?} has type {}, which is not supported", name, type_name);
    }
    if (shape.size() > 3)
        fail(MOEBLAS_UNSUPPORTED, "tensor {:?} has {} axes, and weights have up to 3", name, shape.size());
    const auto axis = [&](size_t from_last) { return from_last < shape.size() ? shape.rbegin()[from_last] : 1; };
    if (axis(0) == 0 || axis(1) == 0 || axis(2) == 0) fail(MOEBLAS_BAD_FILE, "tensor {:?} is empty", name);
    return {sizeof(moeblas_tensor), type, axis(2), axis(1), axis(0), data};
}

const StoredTensor* Model::find(std::string_view tensor_name) const {
    const auto found = tensors_by_name.find(tensor_name);
    return found != tensors_by_name.end() ? found->second : nullptr;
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

std::unique_ptr<Model> open_model(const std::string& path) {
    auto model = std::make_unique<Model>();
    const gguf::Metadata metadata = gguf::read(path, *model);
    gguf::find_layers(metadata, *model);
    return model;
}

}  // namespace moeblas::impl
