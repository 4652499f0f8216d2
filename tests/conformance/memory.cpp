#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/sizes.hpp"
#include "base/small_floats.hpp"
#include "conformance/harness.hpp"

namespace moeblas::test {
namespace {

constexpr int64_t kGuard = 1024;
constexpr int64_t kWorkspaceSkew = 3;

bool all_are(std::span<const uint8_t> bytes, uint8_t value) {
    return std::ranges::count(bytes, value) == std::ssize(bytes);
}

}  // namespace

Memory::Memory(int64_t bytes, int64_t alignment) {
    if (bytes == 0) return;
    if (!on_cpu()) {
        const auto buffer = std::make_shared<Buffer>(device(), bytes);
        buffer_ = buffer->get();
        owner_ = buffer;
        return;
    }
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = impl::round_up(bytes, page);
    auto* pages =
        static_cast<uint8_t*>(mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (pages == MAP_FAILED || mprotect(pages + usable, page, PROT_NONE) != 0) throw std::bad_alloc();
    owner_ = {pages, [=](void* start) { munmap(start, usable + page); }};
    buffer_ = {pages + usable - impl::round_up(bytes, alignment), 0, bytes};
}

void Memory::write(std::span<const uint8_t> bytes) const {
    check(moeblas_buffer_write(device().get(), buffer_, bytes.data(), std::ssize(bytes)));
}

std::vector<uint8_t> Memory::read(int64_t offset, int64_t bytes) const {
    std::vector<uint8_t> copy(bytes);
    check(moeblas_buffer_read(device().get(), {buffer_.data, offset, buffer_.bytes - offset}, copy.data(), bytes));
    return copy;
}

std::ostream& operator<<(std::ostream& out, const Placement& placement) {
    out << describe_type(placement.type).name;
    if (placement.gap != 0) out << "+gap" << placement.gap;
    if (placement.skew != 0) out << "+skew" << placement.skew;
    return out;
}

// `values` are floats, or with MOEBLAS_I32 integers.
Matrix::Matrix(int64_t rows, int64_t columns, Placement placement, int64_t guard, const void* values)
    : rows_(rows),
      columns_(columns),
      placement_(placement),
      element_bytes_(placement.type == MOEBLAS_F16 || placement.type == MOEBLAS_BF16 ? 2 : 4),
      start_(guard + placement.skew * element_bytes_),
      stride_bytes_((columns + placement.gap) * element_bytes_),
      memory_(rows > 0 ? start_ + rows * stride_bytes_ - placement.gap * element_bytes_ + guard : 2 * guard,
              placement.skew != 0 ? 16 : 1) {
    std::vector<uint8_t> image(memory_.get().bytes, 0xff);
    for (int64_t row = 0; values != nullptr && row < rows; ++row) {
        uint8_t* to = &image[start_ + row * stride_bytes_];
        const float* from = static_cast<const float*>(values) + row * columns;
        if (element_bytes_ == 4) std::memcpy(to, from, columns * 4);
        for (int64_t i = 0; element_bytes_ == 2 && i < columns; ++i) {
            const uint16_t bits =
                placement.type == MOEBLAS_F16 ? impl::float_to_f16(from[i]) : impl::float_to_bf16(from[i]);
            std::memcpy(to + 2 * i, &bits, 2);
        }
    }
    memory_.write(image);
}

Matrix::Matrix(const std::vector<float>& values, int64_t columns, Placement placement)
    : Matrix(std::ssize(values) / columns, columns, placement, 0, values.data()) {}

Matrix::Matrix(const std::vector<int32_t>& values, int64_t columns, Placement placement)
    : Matrix(std::ssize(values) / columns, columns, {MOEBLAS_I32, placement.gap, placement.skew}, 0, values.data()) {}

Matrix Matrix::output(int64_t rows, int64_t columns, Placement placement, std::span<const float> values) {
    return {rows, columns, placement, kGuard, values.empty() ? nullptr : values.data()};
}

moeblas_view Matrix::view(int64_t first_row) const {
    return {memory_.get().data, placement_.type, placement_.gap != 0 ? columns_ + placement_.gap : 0,
            start_ + first_row * stride_bytes_};
}

std::vector<uint8_t> Matrix::elements() const {
    std::vector<uint8_t> image = memory_.read(0, memory_.get().bytes);
    const int64_t row_bytes = columns_ * element_bytes_;
    std::vector<uint8_t> dense(rows_ * row_bytes);
    for (int64_t row = 0; row < rows_; ++row) {
        const auto first = image.begin() + start_ + row * stride_bytes_;
        std::copy_n(first, row_bytes, dense.begin() + row * row_bytes);
        std::fill_n(first, row_bytes, 0xff);
    }
    if (!all_are(image, 0xff)) {
        const auto changed = std::ranges::find_if(image, [](uint8_t byte) { return byte != 0xff; });
        ADD_FAILURE() << "a write outside the output, at byte " << changed - image.begin() - start_ << " of " << rows_
                      << " rows of " << row_bytes << " bytes, " << stride_bytes_ << " apart";
    }
    return dense;
}

std::vector<float> Matrix::floats() const {
    const std::vector<uint8_t> bytes = elements();
    std::vector<float> values(rows_ * columns_);
    if (element_bytes_ == 4) std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(values.data()));
    for (size_t i = 0; element_bytes_ == 2 && i < values.size(); ++i) {
        const auto bits = static_cast<uint16_t>(bytes[2 * i] | bytes[2 * i + 1] << 8);
        values[i] = placement_.type == MOEBLAS_F16 ? impl::f16_to_float(bits) : impl::bf16_to_float(bits);
    }
    return values;
}

std::vector<int32_t> Matrix::integers() const {
    std::vector<int32_t> values(rows_ * columns_);
    std::ranges::copy(elements(), reinterpret_cast<uint8_t*>(values.data()));
    return values;
}

Workspace::Workspace(int64_t bytes, uint8_t fill)
    : bytes_(bytes), fill_(fill), memory_(kGuard + kWorkspaceSkew + bytes + kGuard, 16) {
    memory_.write(std::vector<uint8_t>(memory_.get().bytes, fill));
}

Workspace::~Workspace() {
    try {
        if (!all_are(memory_.read(0, kGuard + kWorkspaceSkew), fill_)) ADD_FAILURE() << "a write before the workspace";
        if (!all_are(memory_.read(kGuard + kWorkspaceSkew + bytes_, kGuard), fill_))
            ADD_FAILURE() << "a write after the workspace";
    } catch (const Error& error) {
        ADD_FAILURE() << error.what();
    }
}

moeblas_buffer Workspace::get() const { return {memory_.get().data, kGuard + kWorkspaceSkew, bytes_}; }

}  // namespace moeblas::test
