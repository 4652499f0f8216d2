// A file's tensors, and typed, bounded access to their elements.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.hpp"

namespace moeblas::impl {

inline constexpr moeblas_type kNoType = -1;

struct FileTensor {
    std::string name;
    moeblas_type type = kNoType;
    std::string type_name;
    std::vector<int64_t> shape;         // the outermost axis first
    std::string_view bytes;             // with no data if the type is unknown
    mutable int64_t expert_layer = -1;  // whose routed experts it is part of; set while the model opens

    // Fails for a type that the library lacks, or more than three axes.
    moeblas_tensor as_weights() const;
};

// A tensor, or one expert's part of a stacked one.
class TensorView {
public:
    using Shape = std::initializer_list<int64_t>;

    explicit TensorView(const FileTensor& tensor) : tensor_(&tensor), shape_(tensor.shape), bytes_(tensor.bytes) {}
    // One of `count` equal parts along the first axis.
    TensorView part(int64_t index, int64_t count) const;

    const FileTensor& tensor() const { return *tensor_; }
    std::string_view type() const { return tensor_->type_name; }
    bool is_float() const { return type() == "f32" || type() == "f16" || type() == "bf16"; }
    std::span<const int64_t> shape() const { return shape_; }
    int64_t size() const;
    const std::byte* data() const { return reinterpret_cast<const std::byte*>(bytes_.data()); }
    int64_t bytes() const { return std::ssize(bytes_); }

    // Axes of length 1 do not count.
    bool has_shape(Shape shape) const;
    // These fail, or return the view.
    const TensorView& of_shape(Shape shape) const;
    const TensorView& of_rank(size_t rank, const char* axes) const;
    const TensorView& of_type(std::initializer_list<std::string_view> types) const;
    const TensorView& of_floats() const { return of_type({"f32", "f16", "bf16"}); }

    // Nothing in a file is aligned.
    template <class T>
    T at(int64_t index) const {
        T value;
        std::memcpy(&value, data() + index * sizeof(T), sizeof(T));
        return value;
    }
    // Of any type that is not in blocks.
    void read(float* values) const;
    std::vector<float> floats() const;

    template <class... Args>
    [[noreturn]] void refuse(moeblas_status status, fmt::format_string<Args...> format, Args&&... args) const {
        fail(status, "tensor {:?} {}", tensor_->name, fmt::format(format, std::forward<Args>(args)...));
    }
    // `expected` lacks the axis of experts, like the shape of a part.
    [[noreturn]] void refuse_shape(std::string_view expected) const;

private:
    const FileTensor* tensor_;
    std::span<const int64_t> shape_;
    std::string_view bytes_;
};

}  // namespace moeblas::impl
