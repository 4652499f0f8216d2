// A model as the C interface sees it, whatever its files are like. A reader fills one in.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.hpp"
#include "checkpoint/mapped_file.hpp"
#include "moeblas/model.h"

namespace moeblas::impl {

struct StoredTensor {
    std::string name;
    moeblas_type type;
    std::string type_name;
    std::vector<int64_t> shape;  // the outermost axis first
    const char* data;            // null if the type is unknown

    // Fails for a type that the library lacks, or more than three axes.
    moeblas_tensor as_weights() const;
};

// The structs and arrays that recipes point to.
class RecipeParts {
public:
    template <class T>
    const T* keep(T value) {
        auto part = std::make_shared<const T>(std::move(value));
        parts_.push_back(part);
        return part.get();
    }

private:
    std::vector<std::shared_ptr<const void>> parts_;
};

struct ModelLayer {
    moeblas_model_layer_info info{.gate_type = "", .up_type = "", .down_type = ""};  // but for its obstacle
    moeblas_layer_desc recipe{};
    std::optional<Error> obstacle;
};

struct Model {
    const char* format = "";
    std::string architecture, name;
    std::deque<MappedFile> files;
    std::deque<StoredTensor> tensors;  // in the files' order
    std::map<std::string_view, const StoredTensor*> tensors_by_name;
    std::vector<ModelLayer> layers;
    RecipeParts parts;

    // Null if there is none.
    const StoredTensor* find(std::string_view tensor_name) const;
    // "0, 2-47", or "none".
    std::string moe_layers_text() const;
};

std::unique_ptr<Model> open_model(const std::string& path);

}  // namespace moeblas::impl
