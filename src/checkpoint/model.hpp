// A model as the C interface sees it, whatever its files are like. A reader fills one in.
//
//     gguf/reader ----------+                  +-- gguf/layers ---------+
//                           +--> Model --------+                        +--> MoeBlock --> Recipe
//     safetensors/reader ---+    tensors, keys +-- safetensors/layers --+    per layer    per load
//
// A reader knows a container: it maps the files, and checks every size and offset of their headers. `layers` knows that
// format's names for tensors and keys. With the architecture's row of recipe/architectures.cpp, it turns a layer's
// tensors into an MoeBlock, which says where each matrix lies and how to convert it. Only a Recipe reads the weights,
// so a model opens at once whatever its size. A layer that cannot run keeps the error as its obstacle, and the rest of
// the model stays usable.
#pragma once

#include <deque>
#include <memory>

#include "checkpoint/keys.hpp"
#include "checkpoint/recipe/moe_block.hpp"
#include "moeblas/model.h"
#include "os/files.hpp"

namespace moeblas::impl {

struct ModelLayer {
    moeblas_model_layer_info info{.gate_type = "", .up_type = "", .down_type = ""};  // but for its obstacle
    std::function<MoeBlock()> read;  // anew each time: a large model has tens of thousands of matrices
    std::optional<Error> obstacle;
};

struct Model {
    const char* format = "";
    std::string architecture, name;
    std::deque<MappedFile> files;
    std::vector<std::string> side_files;  // config.json, the index and so on
    std::unique_ptr<const Keys> keys;
    std::deque<FileTensor> tensors;  // in the files' order
    std::map<std::string_view, const FileTensor*> tensors_by_name;
    std::vector<ModelLayer> layers;
    std::optional<Error> obstacle;  // why no weight may be used
    // The matrices that a name stands for, in order, or none if it is a plain array of numbers.
    std::function<std::vector<LinearWeight>(std::string_view name)> matrices;

    // In rising order. A layer is dense until it gets a reader.
    void add_layer(size_t index);
    // For a layer with experts. It reads the block once, to describe it or to find the obstacle.
    void set_reader(size_t index, std::function<MoeBlock()> reader);
    // For files that announce a transform of the weights, which the model's maker undoes at run time.
    void refuse_weights(std::string_view announcement);
    void require_unchanged() const;
    // False if there is a tensor of its name already.
    bool add(FileTensor tensor);
    // Null if there is none.
    const FileTensor* find(std::string_view tensor_name) const;
    const FileTensor& tensor(std::string_view tensor_name) const;
    // As moeblas_model_values.
    void read_values(std::string_view tensor_name, float* values, int64_t count) const;
    // "0, 2-47", or "none".
    std::string moe_layers_text() const;
};

std::shared_ptr<const Model> open_model(const std::string& path);

}  // namespace moeblas::impl
