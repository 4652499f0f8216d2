#include "checkpoint/tensor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/small_floats.hpp"
#include "formats/formats.hpp"

namespace moeblas::impl {

moeblas_tensor FileTensor::as_weights() const {
    if (bytes.data() == nullptr || find_format(type) == nullptr) {
        fail(MOEBLAS_UNSUPPORTED, "tensor {:?} has type {}, which is not supported", name, type_name);
    }
    if (shape.size() > 3)
        fail(MOEBLAS_UNSUPPORTED, "tensor {:?} has {} axes, and weights have up to 3", name, shape.size());
    const auto axis = [&](size_t from_last) { return from_last < shape.size() ? shape.rbegin()[from_last] : 1; };
    if (axis(0) == 0 || axis(1) == 0 || axis(2) == 0) fail(MOEBLAS_BAD_FILE, "tensor {:?} is empty", name);
    return {sizeof(moeblas_tensor), type, axis(2), axis(1), axis(0), bytes.data()};
}

TensorView TensorView::part(int64_t index, int64_t count) const {
    if (shape_.empty() || shape_[0] != count) refuse_shape(fmt::format("{}, ...", count));
    TensorView part = *this;
    part.shape_ = shape_.subspan(1);
    part.bytes_ = bytes_.substr(bytes_.size() / count * index, bytes_.size() / count);
    return part;
}

int64_t TensorView::size() const {
    return std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies());
}

bool TensorView::has_shape(Shape shape) const {
    const auto longer = [](int64_t length) { return length != 1; };
    auto ours = std::ranges::find_if(shape_, longer);
    for (const int64_t length : shape) {
        if (length == 1) continue;
        if (ours == shape_.end() || *ours != length) return false;
        ours = std::find_if(ours + 1, shape_.end(), longer);
    }
    return ours == shape_.end();
}

const TensorView& TensorView::of_shape(Shape shape) const {
    if (!has_shape(shape)) refuse_shape(fmt::format("{}", fmt::join(shape, ", ")));
    return *this;
}

const TensorView& TensorView::of_rank(size_t rank, const char* axes) const {
    if (shape_.size() != rank || size() == 0) refuse_shape(axes);
    return *this;
}

const TensorView& TensorView::of_type(std::initializer_list<std::string_view> types) const {
    if (std::ranges::find(types, type()) == types.end())
        refuse(MOEBLAS_UNSUPPORTED, "has type {}, where {} was expected", type(), fmt::join(types, " or "));
    return *this;
}

void TensorView::refuse_shape(std::string_view expected) const {
    const std::string experts = shape_.size() < tensor_->shape.size() ? fmt::format("{}, ", tensor_->shape[0]) : "";
    refuse(MOEBLAS_BAD_FILE, "has shape [{}], where [{}{}] was expected", fmt::join(tensor_->shape, ", "), experts,
           expected);
}

void TensorView::read(float* values) const {
    const int64_t count = size();
    const auto widen = [&]<class T>(std::string_view name, T /*element*/, auto convert) {
        if (type() != name) return false;
        for (int64_t i = 0; i < count; ++i) values[i] = convert(at<T>(i));
        return true;
    };
    const auto cast = [](auto value) { return static_cast<float>(value); };
    const auto e8m0 = [](uint8_t bits) { return bits == 255 ? NAN : 2 * e8m0_half_to_float(bits); };
    const bool known = widen("f32", float{}, cast) || widen("f64", double{}, cast) ||
                       widen("f16", uint16_t{}, [](uint16_t bits) { return f16_to_float(bits); }) ||
                       widen("bf16", uint16_t{}, [](uint16_t bits) { return bf16_to_float(bits); }) ||
                       widen("f8_e4m3", uint8_t{}, e4m3_to_float) || widen("f8_e8m0", uint8_t{}, e8m0) ||
                       widen("bool", uint8_t{}, cast) || widen("u8", uint8_t{}, cast) || widen("i8", int8_t{}, cast) ||
                       widen("i16", int16_t{}, cast) || widen("i32", int32_t{}, cast) || widen("i64", int64_t{}, cast);
    if (!known) refuse(MOEBLAS_UNSUPPORTED, "has type {}, which is not supported", type());
}

std::vector<float> TensorView::floats() const {
    std::vector<float> values(size());
    read(values.data());
    return values;
}

}  // namespace moeblas::impl
