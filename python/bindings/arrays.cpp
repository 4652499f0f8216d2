#include "arrays.hpp"

#include <algorithm>
#include <unordered_map>

namespace moeblas::python {

// The start of DLPack's table of C functions, version 1. It reads a PyTorch tensor some 30 times faster than
// __dlpack__, which is written in Python.
struct ExchangeApi {
    uint32_t major_version, minor_version;
    const void *older, *allocate, *to_managed, *from_managed;
    int (*describe)(void* object, nb::dlpack::dltensor* tensor);
};

namespace {

constexpr int32_t kPinnedHost = 3;

const ExchangeApi* exchange_api(nb::handle type) {
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
    const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    return api->major_version == 1 && api->describe != nullptr ? api : nullptr;
}

// Kinds and their types are kept for ever, so that no other type can take an address.
const Kind& kind_of(nb::handle type) {
    static std::unordered_map<PyObject*, Kind> kinds;
    if (const auto known = kinds.find(type.ptr()); known != kinds.end()) return known->second;
    const nb::handle kind =
        surviving_exit([&] { return nb::module_::import_("moeblas._arrays").attr("kind_of")(type).release(); });
    const auto field = [&](const char* name) { return nb::getattr(kind, name).release(); };
    const nb::handle stream = field("stream");
    // The table orders no streams, so it is of use only where we know the library's own.
    const Kind found{kind,
                     field("allocate"),
                     stream,
                     field("adopt"),
                     field("detach"),
                     field("convert"),
                     field("forward_ad"),
                     field("refuse_tangents"),
                     stream.is_none() ? nullptr : exchange_api(type)};
    return kinds.emplace(type.inc_ref().ptr(), found).first->second;
}

std::string text(const Shape& shape) { return nb::repr(as_tuple(shape)).c_str(); }

std::string text(const nb::dlpack::dtype& dtype) {
    constexpr const char* kFamilies[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    if (dtype.code >= std::size(kFamilies)) return fmt::format("another type of {} bits", dtype.bits);
    return fmt::format("{}{}", kFamilies[dtype.code], dtype.bits);
}

}  // namespace

Array::Array(nb::handle object, const char* name, Use use)
    : object_(nb::borrow(object)), name_(name), kind_(&kind_of(object.type())) {
    if (!kind_->detach.is_none()) check_derivatives(use);
    nb::dlpack::dltensor tensor;
    bool valid = false;
    bool holds_bfloat16 = false;
    if (kind_->exchange != nullptr) {
        valid = kind_->exchange->describe(object_.ptr(), &tensor) == 0;
        if (!valid) PyErr_Clear();
    } else {
        valid = read_from(object_, use);
        if (!valid && !kind_->convert.is_none()) {
            const nb::object converted = call_python(kind_->convert, object_, name, use == Use::kWrite);
            valid = read_from(nb::object(converted[0]), use);
            holds_bfloat16 = nb::cast<bool>(converted[1]);
        }
        tensor = {const_cast<void*>(imported_.data()),         {imported_.device_type(), imported_.device_id()},
                  static_cast<int32_t>(imported_.ndim()),      imported_.dtype(),
                  const_cast<int64_t*>(imported_.shape_ptr()), const_cast<int64_t*>(imported_.stride_ptr())};
    }
    if (!valid) {
        wrong_type("{} must be a {}dense array of numbers that NumPy or DLPack can share, but is a {} that is not",
                   name, use == Use::kWrite ? "writable " : "", nb::inst_name(object).c_str());
    }
    data_ = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
    device_ = tensor.device;
    dtype_ = holds_bfloat16 ? kBfloat16.dtype : tensor.dtype;
    shape_.assign(tensor.shape, tensor.shape + tensor.ndim);
    strides_.assign(tensor.strides, tensor.strides + tensor.ndim);
    if (tensor.data == nullptr && count(shape_) > 0) wrong_value("{} must hold values, but has no memory", name);
}

void Array::check_derivatives(Use use) {
    static const nb::handle kLevel = PyUnicode_InternFromString("_current_level");
    static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
    if (use != Use::kFreeze && nb::cast<int>(nb::getattr(kind_->forward_ad, kLevel)) >= 0)
        call_python(kind_->refuse_tangents, object_);
    if (nb::getattr(object_, kRequiresGrad).is(Py_True))
        object_ = call_python(kind_->detach, object_, name_, use == Use::kFreeze);
}

bool Array::read_from(nb::handle source, Use use) {
    if (use != Use::kWrite) return nb::try_cast(source, imported_, false) && imported_.is_valid();
    nb::ndarray<> writable;
    if (nb::try_cast(source, writable, false) && writable.is_valid()) imported_ = nb::ndarray<nb::ro>(writable);
    return imported_.is_valid();
}

std::string Array::device() const {
    if (device_.device_type == nb::device::cpu::value || device_.device_type == kPinnedHost) return "cpu";
    if (device_.device_type == nb::device::cuda::value) return "cuda:" + std::to_string(device_.device_id);
    return fmt::format("DLPack's device {}", device_.device_type);
}

void Array::expect_on(const std::string& expected) const {
    if (device() != expected) wrong_value("{} must be on {}, but is on {}", name_, expected, device());
}

void Array::expect_shape(const Shape& shape) const {
    if (shape_ != shape) wrong_value("{} must have shape {}, but has {}", name_, text(shape), text(shape_));
}

const Element& Array::element(std::initializer_list<const Element*> allowed) const {
    for (const Element* element : allowed)
        if (element->dtype == dtype_) return *element;
    std::string names;
    for (const Element* element : allowed) names += (names.empty() ? "" : " or ") + std::string(element->name);
    wrong_type("{} must be {}, but is {}", name_, names, text(dtype_));
}

int64_t Array::columns() const {
    if (shape_.empty()) wrong_value("{} must have at least one axis, but has none", name_);
    return shape_.back();
}

Shape Array::leading(int64_t columns) const {
    if (shape_.empty() || shape_.back() != columns)
        wrong_value("{} must have shape (..., {}), but has {}", name_, columns, text(shape_));
    return {shape_.begin(), shape_.end() - 1};
}

int64_t Array::row_stride() const {
    const int64_t length = columns();
    if (count(shape_) == 0) return length;
    if (length > 1 && strides_.back() != 1) wrong_strides();
    int64_t step = length;
    int64_t rows = 1;
    for (size_t axis = shape_.size() - 1; axis-- > 0;) {
        if (shape_[axis] == 1) continue;
        if (rows == 1) step = strides_[axis];
        if (step < length || strides_[axis] / rows != step || strides_[axis] % rows != 0) wrong_strides();
        rows *= shape_[axis];
    }
    return step;
}

int64_t Array::stride(size_t axis) const {
    if ((columns() > 1 && strides_.back() != 1) || (shape_[axis] > 1 && strides_[axis] < columns())) wrong_strides();
    return shape_[axis] > 1 ? strides_[axis] : 0;
}

const void* Array::dense(const Element& expected, const Shape& shape) const {
    expect_on("cpu");
    element({&expected});
    expect_shape(shape);
    if (row_stride() != columns()) wrong_strides();
    if (reinterpret_cast<uintptr_t>(data_) % expected.bytes() != 0) wrong_value("{} must be aligned", name_);
    return data_;
}

void Array::wrong_strides() const {
    wrong_value(
        "{} must have contiguous, evenly spaced rows, but has shape {} and strides {}: pass a contiguous copy of it",
        name_, text(shape_), text(strides_));
}

int64_t count(const Shape& shape) {
    int64_t product = 1;
    for (const int64_t length : shape)
        if (__builtin_mul_overflow(product, length, &product)) wrong_value("shape {} is too large", text(shape));
    return product;
}

Shape with_axis(Shape shape, int64_t length) {
    shape.push_back(length);
    return shape;
}

nb::tuple as_tuple(const Shape& shape) {
    nb::list lengths;
    for (const int64_t length : shape) lengths.append(length);
    return nb::tuple(lengths);
}

nb::object numpy_view(const void* data, const Element& element, const Shape& shape, nb::handle owner,
                      const Shape& strides) {
    const std::vector<size_t> lengths(shape.begin(), shape.end());
    return nb::cast(nb::ndarray<nb::numpy, nb::ro>(data, lengths.size(), lengths.data(), owner,
                                                   strides.empty() ? nullptr : strides.data(), element.dtype));
}

}  // namespace moeblas::python
