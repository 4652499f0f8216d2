// Python's arrays, whatever their library, as the C interface needs to see them. It trusts the extent of a view, so
// every shape and stride is checked here.
#pragma once

#include <fmt/format.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "gil.hpp"
#include "moeblas/moeblas.hpp"

namespace moeblas::python {

namespace nb = nanobind;

using Shape = std::vector<int64_t>;

template <class... Args>
[[noreturn]] void wrong_value(fmt::format_string<Args...> format, Args&&... args) {
    throw Error(MOEBLAS_INVALID_ARGUMENT, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void wrong_type(fmt::format_string<Args...> format, Args&&... args) {
    throw nb::type_error(fmt::format(format, std::forward<Args>(args)...).c_str());
}

struct Element {
    const char* name;
    nb::dlpack::dtype dtype;
    moeblas_type type;

    int64_t bytes() const { return dtype.bits / 8; }
};

// The codes are DLPack's. Views cannot hold the last two.
inline constexpr Element kFloat32{"float32", {2, 32, 1}, MOEBLAS_F32};
inline constexpr Element kFloat16{"float16", {2, 16, 1}, MOEBLAS_F16};
inline constexpr Element kBfloat16{"bfloat16", {4, 16, 1}, MOEBLAS_BF16};
inline constexpr Element kInt32{"int32", {0, 32, 1}, MOEBLAS_I32};
inline constexpr Element kInt64{"int64", {0, 64, 1}, -1};
inline constexpr Element kUint8{"uint8", {1, 8, 1}, -1};

template <class... Args>
nb::object call_python(nb::handle function, const Args&... args) {
    return surviving_exit([&] { return function(args...); });
}

struct ExchangeApi;

// What differs between array libraries: a Kind of _arrays.py.
struct Kind {
    nb::handle library, allocate, stream, adopt, detach, convert, forward_ad, refuse_tangents;
    const ExchangeApi* exchange;
};

enum class Use : uint8_t {
    kRead,
    kWrite,
    kFreeze  // read as constants, so a tensor that asks for gradients is fine
};

class Array {
public:
    Array(nb::handle object, const char* name, Use use = Use::kRead);

    nb::handle object() const { return object_; }
    const Kind& kind() const { return *kind_; }
    const Shape& shape() const { return shape_; }
    std::byte* data() const { return data_; }
    // "cpu" or "cuda:N", as devices are named.
    std::string device() const;

    void expect_on(const std::string& expected) const;
    void expect_shape(const Shape& shape) const;
    const Element& element(std::initializer_list<const Element*> allowed) const;
    const Element& float_element() const { return element({&kFloat32, &kFloat16, &kBfloat16}); }
    int64_t columns() const;
    // The shape without its last axis, which must be `columns` long.
    Shape leading(int64_t columns) const;

    // In elements, with all axes but the last taken as one.
    int64_t row_stride() const;
    // In elements, of an array whose rows have no gaps. 0 for an axis of one entry.
    int64_t stride(size_t axis) const;
    // In host memory, with no gaps.
    const void* dense(const Element& expected, const Shape& shape) const;

private:
    void check_derivatives(Use use);
    bool read_from(nb::handle source, Use use);
    [[noreturn]] void wrong_strides() const;

    nb::object object_;
    nb::ndarray<nb::ro> imported_;
    const char* name_;
    const Kind* kind_;
    std::byte* data_ = nullptr;
    nb::dlpack::device device_;
    nb::dlpack::dtype dtype_;
    Shape shape_, strides_;
};

int64_t count(const Shape& shape);
Shape with_axis(Shape shape, int64_t length);
nb::tuple as_tuple(const Shape& shape);
// A read-only NumPy array that keeps `owner` alive. Strides are in elements, and none means no gaps.
nb::object numpy_view(const void* data, const Element& element, const Shape& shape, nb::handle owner,
                      const Shape& strides = {});

}  // namespace moeblas::python
