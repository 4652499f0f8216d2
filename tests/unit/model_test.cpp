// What model.h promises a program. tests/python has the files' many forms and faults.
#include "moeblas/model.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>

#include "unit/tiny_file.hpp"

namespace moeblas::test {
namespace {

TEST(Model, ALayerOutlivesItsModel) {
    const Device device("cpu");
    const Layer layer(device, Model(TinyFile("qwen3moe").path).layer(1));
    float value = 1;
    const moeblas_view in_place = view(&value, MOEBLAS_F32);
    layer.run({.tokens = 1, .x = in_place, .y = in_place}, Buffer(device, layer.workspace(1)));
    EXPECT_NEAR(value, 2 / (1 + std::exp(-2.0)) * 3 * 4, 1e-4);
}

TEST(Model, ARecipeOutlivesItsModel) {
    const int32_t second = 1;
    const Recipe recipe = Model(TinyFile("qwen3moe").path).load(1, {.experts = &second, .expert_count = 1});
    EXPECT_EQ(recipe.desc().routing->experts, 1);
    EXPECT_EQ(reference::dequantize(*recipe.desc().experts->down), std::vector<float>{4});
}

TEST(Model, ListsItsFiles) {
    const TinyFile file("qwen3moe");
    const Model model(file.path);
    EXPECT_EQ(model.files(), std::vector{file.path});
    const char* path = nullptr;
    EXPECT_EQ(moeblas_model_file_at(model.get(), 1, &path), MOEBLAS_INVALID_ARGUMENT);
}

TEST(Model, NoCallReadsAFileThatHasChanged) {
    const TinyFile file("qwen3moe");
    const Model model(file.path);
    const Recipe recipe = model.load(1);
    std::filesystem::resize_file(file.path, 0);
    float values[2];
    EXPECT_THROW(recipe.desc(), Error);
    EXPECT_THROW(model.load(1), Error);
    EXPECT_THROW(model.layer(1), Error);
    EXPECT_THROW(model.tensor("blk.1.ffn_up_exps.weight"), Error);
    EXPECT_THROW(model.values("blk.1.ffn_up_exps.weight", values), Error);
    EXPECT_THROW(model.number("qwen3moe.expert_used_count"), Error);
    EXPECT_THROW(model.text("general.architecture"), Error);
}

TEST(Model, DescribesALayerThatCannotRun) {
    const Model model(TinyFile("other").path);
    EXPECT_EQ(model.info().layers, 2);
    EXPECT_EQ(model.layer_at(0).kind, MOEBLAS_LAYER_ABSENT);
    const moeblas_model_layer_info layer = model.layer_at(1);
    EXPECT_EQ(layer.kind, MOEBLAS_LAYER_MOE);
    EXPECT_EQ(layer.experts, 2);
    EXPECT_STREQ(layer.down_type, "f32");
    EXPECT_NE(layer.obstacle, nullptr);
    EXPECT_EQ(static_cast<const float*>(model.tensor("blk.1.ffn_up_exps.weight").data)[1], 3);
}

TEST(Model, Statuses) {
    const Model model(TinyFile("other").path);
    auto desc = sized<moeblas_layer_desc>();
    auto tensor = sized<moeblas_tensor>();
    auto tensor_info = sized<moeblas_model_tensor_info>();
    auto layer_info = sized<moeblas_model_layer_info>();
    EXPECT_EQ(moeblas_model_layer(model.get(), 1, &desc), MOEBLAS_UNSUPPORTED);
    EXPECT_EQ(moeblas_model_layer(model.get(), 0, &desc), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(moeblas_model_layer(nullptr, 1, &desc), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(moeblas_model_layer_at(model.get(), 2, &layer_info), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(moeblas_model_tensor_at(model.get(), -1, &tensor_info), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(moeblas_model_tensor(model.get(), nullptr, &tensor), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(moeblas_model_describe(model.get(), nullptr), MOEBLAS_INVALID_ARGUMENT);

    moeblas_model* none = nullptr;
    EXPECT_EQ(moeblas_model_open(nullptr, &none), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(moeblas_model_open("/dev/null", &none), MOEBLAS_BAD_FILE);
    EXPECT_EQ(none, nullptr);
    moeblas_model_close(none);
}

}  // namespace
}  // namespace moeblas::test
