#include "checkpoint/model.hpp"

#include <fmt/format.h>

#include <mutex>
#include <set>

#include "api/checks.hpp"
#include "api/guard.hpp"
#include "checkpoint/recipe.hpp"
#include "moeblas/model.h"

using namespace moeblas::impl;

struct moeblas_model {
    std::shared_ptr<const Model> contents;
    // What has been handed out, and must live until the model is closed.
    mutable std::mutex mutex;
    mutable std::map<int32_t, Recipe> recipes;
    mutable std::set<std::string> texts;
};

struct moeblas_recipe {
    std::shared_ptr<const Model> model;
    Recipe contents;
};

namespace {

const Model& contents(const moeblas_model* model) { return *deref(model, "model").contents; }

// For calls that read the mapped files, or hand out pointers into them.
const Model& unchanged(const moeblas_model* model) {
    contents(model).require_unchanged();
    return contents(model);
}

const char* lack_of_experts(moeblas_layer_kind kind) {
    if (kind == MOEBLAS_LAYER_MOE) return nullptr;
    return kind == MOEBLAS_LAYER_DENSE ? "it is dense, with no experts" : "the model has no such layer";
}

Block read_block(const Model& model, int32_t index) {
    const bool exists = index >= 0 && index < std::ssize(model.layers);
    if (const char* lack = lack_of_experts(exists ? model.layers[index].info.kind : MOEBLAS_LAYER_ABSENT)) {
        fail(MOEBLAS_INVALID_ARGUMENT, "cannot run layer {}: {} (layers with experts: {})", index, lack,
             model.moe_layers_text());
    }
    const ModelLayer& layer = model.layers[index];
    if (layer.obstacle) fail(layer.obstacle->status(), "cannot run layer {}: {}", index, layer.obstacle->what());
    return layer.read();
}

template <class Value>
Value required(const std::optional<Value>& value, std::string_view key) {
    if (!value) fail(MOEBLAS_INVALID_ARGUMENT, "the model has no key {:?}", key);
    return *value;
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
                      .layers = static_cast<int32_t>(all.layers.size()),
                      .side_files = std::ssize(all.side_files)},
                     "info");
    });
}

moeblas_status moeblas_model_file_at(const moeblas_model* model, int64_t index, const char** path) {
    return guard(__func__, [&] {
        const Model& all = contents(model);
        const int64_t files = std::ssize(all.files);
        check_range(index, 0, files + std::ssize(all.side_files) - 1, "index");
        deref(path, "path") = (index < files ? all.files[index].path() : all.side_files[index - files]).c_str();
    });
}

moeblas_status moeblas_model_tensor_at(const moeblas_model* model, int64_t index, moeblas_model_tensor_info* info) {
    return guard(__func__, [&] {
        const auto& tensors = contents(model).tensors;
        require(index >= 0 && index < std::ssize(tensors), "index is {}, and the model has {} tensors", index,
                tensors.size());
        const FileTensor& tensor = tensors[index];
        write_struct(info,
                     {.name = tensor.name.c_str(),
                      .type = tensor.type_name.c_str(),
                      .rank = std::ssize(tensor.shape),
                      .shape = tensor.shape.data()},
                     "info");
    });
}

moeblas_status moeblas_model_tensor(const moeblas_model* model, const char* name, moeblas_tensor* tensor) {
    return guard(__func__,
                 [&] { write_struct(tensor, unchanged(model).tensor(&deref(name, "name")).as_weights(), "tensor"); });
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

moeblas_status moeblas_model_number(const moeblas_model* model, const char* key, double* value) {
    return guard(__func__, [&] {
        const std::string_view name = &deref(key, "key");
        deref(value, "value") = required(unchanged(model).keys->number(name), name);
    });
}

moeblas_status moeblas_model_text(const moeblas_model* model, const char* key, const char** value) {
    return guard(__func__, [&] {
        const std::string_view name = &deref(key, "key");
        const std::string_view text = required(unchanged(model).keys->text(name), name);
        const std::scoped_lock lock(model->mutex);
        deref(value, "value") = model->texts.emplace(text).first->c_str();
    });
}

moeblas_status moeblas_model_values(const moeblas_model* model, const char* name, float* values, int64_t count) {
    return guard(__func__, [&] {
        unchanged(model).read_values(&deref(name, "name"), &deref(values, "values"), count);
        contents(model).require_unchanged();
    });
}

moeblas_status moeblas_model_load(const moeblas_model* model, int32_t index, const moeblas_load_options* options,
                                  moeblas_recipe** recipe) {
    return guard(__func__, [&] {
        deref(recipe, "recipe") = nullptr;
        const moeblas_load_options given = read_optional_struct(options, "options");
        const Block block = read_block(unchanged(model), index);
        check_range(given.threads, 0, kMaxThreads, "options.threads");
        const bool chooses = given.experts != nullptr;
        check_range(given.expert_count, chooses ? 1 : 0, chooses ? MOEBLAS_MAX_EXPERTS : 0, "options.expert_count");
        for (const int32_t expert : std::span(given.experts, given.expert_count))
            check_range(expert, 0, block.routing.experts - 1, "each of options.experts");
        std::unique_ptr<moeblas_recipe> loaded(new moeblas_recipe{model->contents, {block, given}});
        contents(model).require_unchanged();  // loading can take minutes
        *recipe = loaded.release();
    });
}

void moeblas_recipe_destroy(moeblas_recipe* recipe) { delete recipe; }

moeblas_status moeblas_recipe_describe(const moeblas_recipe* recipe, moeblas_layer_desc* desc) {
    return guard(__func__, [&] {
        deref(recipe, "recipe").model->require_unchanged();
        write_struct(desc, recipe->contents.desc(), "desc");
    });
}

moeblas_status moeblas_model_layer(const moeblas_model* model, int32_t index, moeblas_layer_desc* desc) {
    return guard(__func__, [&] {
        const Block block = read_block(unchanged(model), index);
        const std::scoped_lock lock(model->mutex);
        const Recipe& kept = model->recipes.try_emplace(index, block, moeblas_load_options{}).first->second;
        contents(model).require_unchanged();
        write_struct(desc, kept.desc(), "desc");
    });
}
