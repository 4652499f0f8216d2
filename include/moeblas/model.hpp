// model.h for C++20, in the manner of moeblas.hpp.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "moeblas/moeblas.hpp"

namespace moeblas {

// What it returns points into it, so it must outlive that.
class Model {
public:
    explicit Model(const std::string& path)
        : handle_(detail::receive<moeblas_model*>(moeblas_model_open, path.c_str())) {}

    const moeblas_model* get() const { return handle_.get(); }
    moeblas_model_info info() const { return detail::receive<moeblas_model_info>(moeblas_model_describe, get()); }

    moeblas_model_tensor_info tensor_at(int64_t index) const {
        return detail::receive<moeblas_model_tensor_info>(moeblas_model_tensor_at, get(), index);
    }
    moeblas_tensor tensor(const std::string& name) const {
        return detail::receive<moeblas_tensor>(moeblas_model_tensor, get(), name.c_str());
    }

    moeblas_model_layer_info layer_at(int32_t index) const {
        return detail::receive<moeblas_model_layer_info>(moeblas_model_layer_at, get(), index);
    }
    moeblas_layer_desc layer(int32_t index) const {
        return detail::receive<moeblas_layer_desc>(moeblas_model_layer, get(), index);
    }

private:
    std::unique_ptr<moeblas_model, detail::Destroy<moeblas_model_close>> handle_;
};

}  // namespace moeblas
