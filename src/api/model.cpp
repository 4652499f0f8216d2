#include "checkpoint/model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>
#include <set>

#include "api/checks.hpp"
#include "api/guard.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/recipe/recipe.hpp"
#include "moeblas/model.h"

using namespace moeblas::impl;

struct moeblas_model {
    std::shared_ptr<const Model> contents;
    // What has been handed out, and must live until the model is closed.
    mutable std::mutex mutex;
    mutable std::map<int32_t, Recipe> recipes;
    mutable std::set<std::string> texts;
    mutable std::map<std::string, std::vector<double>> number_arrays;
    mutable std::map<std::string, std::vector<const char*>> text_arrays;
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

const Model& with_weights(const moeblas_model* model) {
    if (const std::optional<Error>& obstacle = contents(model).obstacle) throw Error(*obstacle);
    return unchanged(model);
}

const char* lack_of_experts(moeblas_layer_kind kind) {
    if (kind == MOEBLAS_LAYER_MOE) return nullptr;
    return kind == MOEBLAS_LAYER_DENSE ? "it is dense, with no experts" : "the model has no such layer";
}

MoeBlock read_block(const Model& model, int32_t index) {
    const bool exists = index >= 0 && index < std::ssize(model.layers);
    if (const char* lack = lack_of_experts(exists ? model.layers[index].info.kind : MOEBLAS_LAYER_ABSENT)) {
        fail(MOEBLAS_INVALID_ARGUMENT, "cannot run layer {}: {} (layers with experts: {})", index, lack,
             model.moe_layers_text());
    }
    const ModelLayer& layer = model.layers[index];
    if (layer.obstacle) fail(layer.obstacle->status(), "cannot run layer {}: {}", index, layer.obstacle->what());
    return layer.read();
}

LinearWeight find_matrix(const moeblas_model* model, const char* name, int64_t expert) {
    const std::vector<LinearWeight> parts = with_weights(model).matrices(&deref(name, "name"));
    if (!parts.empty()) {
        check_range(expert, 0, std::ssize(parts) - 1, "expert");
        return parts[expert];
    }
    const FileTensor& tensor = contents(model).tensor(name);
    const moeblas_tensor plain = tensor.as_weights();
    check_range(expert, 0, plain.experts - 1, "expert");
    const TensorView all(tensor);
    return LinearWeight::as_stored(plain.experts > 1 ? all.part(expert, plain.experts) : all, plain.rows,
                                   plain.columns);
}

Keys::Value find_key(const moeblas_model* model, const char* key) {
    const Keys::Value value = unchanged(model).keys->find(&deref(key, "key")).value_or(Keys::Null{});
    require(!std::holds_alternative<Keys::Null>(value), "the model has no key {:?}", key);
    return value;
}

// A value as the C interface hands it out. The caller holds the model's mutex.
template <class T>
T handed_out(const moeblas_model& model, const Keys::Value& value, const char* key) {
    constexpr bool kIsNumber = std::is_same_v<T, double>;
    constexpr std::array kKinds = {"null", "a number", "a string", "an array", "an object"};
    const auto* held = std::get_if<std::conditional_t<kIsNumber, double, std::string_view>>(&value);
    require(held != nullptr, "key {:?} holds {}, not {}", key, kKinds[value.index()], kKinds[kIsNumber ? 1 : 2]);
    if constexpr (kIsNumber) {
        return *held;
    } else {
        return model.texts.emplace(*held).first->c_str();
    }
}

template <class T>
void read_key(const moeblas_model* model, const char* key, T* to) {
    const Keys::Value value = find_key(model, key);
    const std::scoped_lock lock(model->mutex);
    deref(to, "value") = handed_out<T>(*model, value, key);
}

template <class T>
void read_array(const moeblas_model* model, const char* key, std::map<std::string, std::vector<T>>& kept,
                const T** values, int64_t* count) {
    const Keys::Value value = find_key(model, key);
    const std::scoped_lock lock(model->mutex);
    if (!kept.contains(key)) {
        const auto* list = std::get_if<Keys::List>(&value);
        if (list != nullptr && list->length > kMaxArrayLength)
            fail(MOEBLAS_UNSUPPORTED, "key {:?} has {} elements, and the limit is {}", key, list->length,
                 kMaxArrayLength);
        std::vector<T> all;
        for (const Keys::Value& element :
             list != nullptr ? model->contents->keys->elements(key, list->length) : std::vector{value})
            all.push_back(handed_out<T>(*model, element, key));
        kept[key] = std::move(all);
    }
    deref(values, "values") = kept[key].data();
    deref(count, "count") = std::ssize(kept[key]);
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
                      .shape = tensor.shape.data(),
                      .expert_layer = tensor.expert_layer},
                     "info");
    });
}

moeblas_status moeblas_model_tensor(const moeblas_model* model, const char* name, moeblas_tensor* tensor) {
    return guard(__func__, [&] {
        write_struct(tensor, with_weights(model).tensor(&deref(name, "name")).as_weights(), "tensor");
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

moeblas_status moeblas_model_number(const moeblas_model* model, const char* key, double* value) {
    return guard(__func__, [&] { read_key(model, key, value); });
}

moeblas_status moeblas_model_text(const moeblas_model* model, const char* key, const char** value) {
    return guard(__func__, [&] { read_key(model, key, value); });
}

moeblas_status moeblas_model_numbers(const moeblas_model* model, const char* key, const double** values,
                                     int64_t* count) {
    return guard(__func__, [&] { read_array(model, key, deref(model, "model").number_arrays, values, count); });
}

moeblas_status moeblas_model_texts(const moeblas_model* model, const char* key, const char* const** values,
                                   int64_t* count) {
    return guard(__func__, [&] { read_array(model, key, deref(model, "model").text_arrays, values, count); });
}

moeblas_status moeblas_model_matrix(const moeblas_model* model, const char* name, int64_t expert,
                                    moeblas_model_matrix_info* info) {
    return guard(__func__, [&] {
        const LinearWeight matrix = find_matrix(model, name, expert);
        write_struct(info,
                     {.rows = matrix.rows,
                      .columns = matrix.columns,
                      .type = matrix.format->type,
                      .scale = matrix.converter().scale},
                     "info");
    });
}

moeblas_status moeblas_model_read_matrix(const moeblas_model* model, const char* name, int64_t expert, void* blocks,
                                         int64_t bytes, int32_t* order) {
    return guard(__func__, [&] {
        const LinearWeight matrix = find_matrix(model, name, expert);
        const int64_t row_bytes = matrix.format->row_bytes(matrix.columns);
        require(bytes == matrix.rows * row_bytes, "bytes must be the {} of {:?}, but is {}", matrix.rows * row_bytes,
                name, bytes);
        std::byte* const to = &deref(static_cast<std::byte*>(blocks), "blocks");
        const RowConverter from = matrix.converter();
        std::iota(&deref(order, "order"), order + matrix.columns, 0);
        std::ranges::copy(from.order, order);
        for (int64_t row = 0; row < matrix.rows; ++row) from.write_row(row, to + row * row_bytes);
        forget_file_pages(matrix.stored.data(), matrix.stored.bytes());
        contents(model).require_unchanged();
    });
}

moeblas_status moeblas_model_values(const moeblas_model* model, const char* name, float* values, int64_t count) {
    return guard(__func__, [&] {
        with_weights(model).read_values(&deref(name, "name"), &deref(values, "values"), count);
        contents(model).require_unchanged();
    });
}

moeblas_status moeblas_model_load(const moeblas_model* model, int32_t index, const moeblas_load_options* options,
                                  moeblas_recipe** recipe) {
    return guard(__func__, [&] {
        deref(recipe, "recipe") = nullptr;
        const moeblas_load_options given = read_optional_struct(options, "options");
        const MoeBlock block = read_block(unchanged(model), index);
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
        const MoeBlock block = read_block(unchanged(model), index);
        const std::scoped_lock lock(model->mutex);
        const Recipe& kept = model->recipes.try_emplace(index, block, moeblas_load_options{}).first->second;
        contents(model).require_unchanged();
        write_struct(desc, kept.desc(), "desc");
    });
}
