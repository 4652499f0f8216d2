#include "models.hpp"

#include <algorithm>

#include "moeblas/model.h"
#include "support.hpp"

namespace moeblas::fuzz {
namespace {

// Of tensors and of layers. More would only slow the search.
constexpr int kMostVisited = 8;

void read_tensor(const moeblas_model* model, int64_t index) {
    moeblas_model_tensor_info info{sizeof(info)};
    expect(accepted(moeblas_model_tensor_at(model, index, &info)), "a listed tensor is described");
    expect_printable(info.type);
    moeblas_tensor tensor{sizeof(tensor)};
    accepted(moeblas_model_tensor(model, info.name, &tensor));
    int64_t count = 1;
    for (int64_t axis = 0; axis < info.rank; ++axis) count *= info.shape[axis];
    if (count > 1 << 14) return;
    const std::string name = info.name;
    const bool holds_codes = name.ends_with("weight") || name.ends_with("packed");
    const std::string wanted = holds_codes ? name.substr(0, name.rfind('.')) + ".weight" : name;
    moeblas_model_matrix_info matrix{sizeof(matrix)};
    if (accepted(moeblas_model_matrix(model, wanted.c_str(), 0, &matrix)))
        count = std::max(count, matrix.rows * matrix.columns);
    std::vector<float> values(std::max<int64_t>(count, 1));
    accepted(moeblas_model_values(model, wanted.c_str(), values.data(), count));
}

void run_layer(const moeblas_layer_desc& desc) {
    moeblas_layer* layer = nullptr;
    expect(accepted(moeblas_layer_create(cpu(), &desc, nullptr, &layer)), "a recipe makes a layer");
    std::vector<float> x(desc.experts->up->columns, 1);
    std::vector<int32_t> ids(desc.routing->top_k);
    moeblas_layer_args args{sizeof(args), 1, {x.data(), MOEBLAS_F32}, {x.data(), MOEBLAS_F32}};
    if (desc.router == nullptr) args.ids = {ids.data(), MOEBLAS_I32};
    int64_t bytes = 0;
    expect(accepted(moeblas_layer_workspace(layer, 1, &bytes)), "a layer states its workspace");
    void* workspace = operator new(bytes);
    expect(accepted(moeblas_layer_run(layer, &args, {workspace, 0, bytes}, nullptr)), "a layer runs");
    operator delete(workspace);
    moeblas_layer_destroy(layer);
}

void load_layer(const moeblas_model* model, int32_t index, const moeblas_load_options& options) {
    moeblas_recipe* recipe = nullptr;
    if (!accepted(moeblas_model_load(model, index, &options, &recipe))) return;
    moeblas_layer_desc desc{sizeof(desc)};
    expect(accepted(moeblas_recipe_describe(recipe, &desc)), "a recipe is described");
    run_layer(desc);
    moeblas_recipe_destroy(recipe);
}

}  // namespace

void use_model(const std::string& path) {
    moeblas_model* model = nullptr;
    if (!accepted(moeblas_model_open(path.c_str(), &model))) return;
    moeblas_model_info info{sizeof(info)};
    expect(accepted(moeblas_model_describe(model, &info)), "an open model is described");
    for (const char* key : {"general.name", "hidden_size", "quantization_config"}) {
        double number = 0;
        const char* text = nullptr;
        if (!accepted(moeblas_model_number(model, key, &number))) accepted(moeblas_model_text(model, key, &text));
    }
    for (const char* key : {"step35.swiglu_clamp_exp", "tokenizer.ggml.tokens", "swiglu_limits"}) {
        const double* numbers = nullptr;
        const char* const* texts = nullptr;
        int64_t count = 0;
        if (!accepted(moeblas_model_numbers(model, key, &numbers, &count)))
            accepted(moeblas_model_texts(model, key, &texts, &count));
    }
    for (int64_t index = 0; index < std::min<int64_t>(info.tensors, kMostVisited); ++index) read_tensor(model, index);
    for (int32_t index = 0; index < std::min(info.layers, kMostVisited); ++index) {
        moeblas_model_layer_info layer{sizeof(layer)};
        expect(accepted(moeblas_model_layer_at(model, index, &layer)), "a listed layer is described");
        load_layer(model, index, {sizeof(moeblas_load_options)});
        if (layer.obstacle != nullptr) continue;
        const int32_t last = layer.experts - 1;
        load_layer(model, index, {sizeof(moeblas_load_options), &last, 1, info.bytes % 2 == 0 ? MOEBLAS_Q8_0 : 0});
    }
    moeblas_model_close(model);
}

}  // namespace moeblas::fuzz
