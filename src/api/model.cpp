#include "checkpoint/model.hpp"

#include <fmt/format.h>

#include "api/guard.hpp"
#include "moeblas/model.h"

using namespace moeblas::impl;

struct moeblas_model {
    std::unique_ptr<const Model> contents;
};

namespace {

const Model& contents(const moeblas_model* model) { return *deref(model, "model").contents; }

const char* lack_of_experts(moeblas_layer_kind kind) {
    if (kind == MOEBLAS_LAYER_MOE) return nullptr;
    return kind == MOEBLAS_LAYER_DENSE ? "it is dense, with no experts" : "the model has no such layer";
}

}  // namespace

moeblas_status moeblas_model_open(const char* path, moeblas_model** model) {
    return guard(__func__, [&] {
        deref(model, "model") = nullptr;
        *model = new moeblas_model{open_model(&deref(path, "path"))};
    });
}

void moeblas_model_close(moeblas_model* model) { delete model; }

moeblas_status moeblas_model_describe(const moeblas_model* model, moeblas_model_info* info) {
    return guard(__func__, [&] {
        const Model& all = contents(model);
        int64_t bytes = 0;
        for (const MappedFile& file : all.files) bytes += std::ssize(file.bytes());
        write_struct(info,
                     {.format = all.format,
                      .architecture = all.architecture.c_str(),
                      .name = all.name.c_str(),
                      .bytes = bytes,
                      .tensors = std::ssize(all.tensors),
                      .files = static_cast<int32_t>(all.files.size()),
                      .layers = static_cast<int32_t>(all.layers.size())},
                     "info");
    });
}

moeblas_status moeblas_model_tensor_at(const moeblas_model* model, int64_t index, moeblas_model_tensor_info* info) {
    return guard(__func__, [&] {
        const auto& tensors = contents(model).tensors;
        require(index >= 0 && index < std::ssize(tensors), "index is {}, and the model has {} tensors", index,
                tensors.size());
        const StoredTensor& tensor = tensors[index];
        write_struct(info,
                     {.name = tensor.name.c_str(),
                      .type = tensor.type_name.c_str(),
                      .rank = std::ssize(tensor.shape),
                      .shape = tensor.shape.data()},
                     "info");
    });
}

moeblas_status moeblas_model_tensor(const moeblas_model* model, const char* name, moeblas_tensor* tensor) {
    return guard(__func__, [&] {
        const std::string_view wanted = &deref(name, "name");
        const StoredTensor* stored = contents(model).find(wanted);
        require(stored != nullptr, "the model has no tensor named {:?}", wanted);
        write_struct(tensor, stored->as_weights(), "tensor");
    });
}

moeblas_status moeblas_model_layer_at(const moeblas_model* model, int32_t index, moeblas_model_layer_info* info) {
    return guard(__func__, [&] {
        const auto& layers = contents(model).layers;
        require(index >= 0 && index < std::ssize(layers), "index is {}, and the model has {} layers", index,
                layers.size());
        const ModelLayer& layer = layers[index];
        moeblas_model_layer_info known = layer.info;
        known.obstacle = layer.obstacle ? layer.obstacle->what() : lack_of_experts(known.kind);
        write_struct(info, known, "info");
    });
}

moeblas_status moeblas_model_layer(const moeblas_model* model, int32_t index, moeblas_layer_desc* desc) {
    return guard(__func__, [&] {
        const Model& all = contents(model);
        const bool exists = index >= 0 && index < std::ssize(all.layers);
        if (const char* lack = lack_of_experts(exists ? all.layers[index].info.kind : MOEBLAS_LAYER_ABSENT)) {
            fail(MOEBLAS_INVALID_ARGUMENT, "cannot run layer {}: {} (layers with experts: {})", index, lack,
                 all.moe_layers_text());
        }
        const ModelLayer& layer = all.layers[index];
        if (layer.obstacle) fail(layer.obstacle->status(), "cannot run layer {}: {}", index, layer.obstacle->what());
        write_struct(desc, layer.recipe, "desc");
    });
}
