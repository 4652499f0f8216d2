// model.h for C++20, in the manner of moeblas.hpp.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "moeblas/moeblas.hpp"

namespace moeblas {

class Recipe {
public:
    explicit Recipe(moeblas_recipe* handle) : handle_(handle) {}

    // Points into this object.
    moeblas_layer_desc desc() const {
        return detail::receive<moeblas_layer_desc>(moeblas_recipe_describe, handle_.get());
    }

private:
    std::unique_ptr<moeblas_recipe, detail::Destroy<moeblas_recipe_destroy>> handle_;
};

// What it returns points into it, so it must outlive that.
class Model {
public:
    explicit Model(const std::string& path)
        : handle_(detail::receive<moeblas_model*>(moeblas_model_open, path.c_str())) {}

    const moeblas_model* get() const { return handle_.get(); }
    moeblas_model_info info() const { return detail::receive<moeblas_model_info>(moeblas_model_describe, get()); }
    // All that it was read from.
    std::vector<std::string> files() const {
        const moeblas_model_info counts = info();
        std::vector<std::string> paths;
        for (int64_t index = 0; index < counts.files + counts.side_files; ++index)
            paths.emplace_back(detail::receive<const char*>(moeblas_model_file_at, get(), index));
        return paths;
    }

    double number(const std::string& key) const {
        return detail::receive<double>(moeblas_model_number, get(), key.c_str());
    }
    const char* text(const std::string& key) const {
        return detail::receive<const char*>(moeblas_model_text, get(), key.c_str());
    }
    std::span<const double> numbers(const std::string& key) const { return array<double>(moeblas_model_numbers, key); }
    std::span<const char* const> texts(const std::string& key) const {
        return array<const char*>(moeblas_model_texts, key);
    }

    moeblas_model_tensor_info tensor_at(int64_t index) const {
        return detail::receive<moeblas_model_tensor_info>(moeblas_model_tensor_at, get(), index);
    }
    moeblas_tensor tensor(const std::string& name) const {
        return detail::receive<moeblas_tensor>(moeblas_model_tensor, get(), name.c_str());
    }
    void values(const std::string& name, std::span<float> to) const {
        check(moeblas_model_values(get(), name.c_str(), to.data(), std::ssize(to)));
    }
    moeblas_model_matrix_info matrix(const std::string& name, int64_t expert = 0) const {
        return detail::receive<moeblas_model_matrix_info>(moeblas_model_matrix, get(), name.c_str(), expert);
    }

    moeblas_model_layer_info layer_at(int32_t index) const {
        return detail::receive<moeblas_model_layer_info>(moeblas_model_layer_at, get(), index);
    }
    Recipe load(int32_t index, moeblas_load_options options = {}) const {
        options = sized(options);
        return Recipe(detail::receive<moeblas_recipe*>(moeblas_model_load, get(), index, &options));
    }
    moeblas_layer_desc layer(int32_t index) const {
        return detail::receive<moeblas_layer_desc>(moeblas_model_layer, get(), index);
    }

private:
    template <class T>
    std::span<const T> array(auto function, const std::string& key) const {
        const T* values = nullptr;
        const auto count = detail::receive<int64_t>(function, get(), key.c_str(), &values);
        return {values, static_cast<size_t>(count)};
    }

    std::unique_ptr<moeblas_model, detail::Destroy<moeblas_model_close>> handle_;
};

}  // namespace moeblas
