// Arithmetic on sizes. It has no dependencies, so that device code can include it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moeblas::impl {

template <class T, class U>
constexpr T ceil_div(T value, U divisor) {
    return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
constexpr T round_up(T value, U multiple) {
    return static_cast<T>(ceil_div(value, multiple) * multiple);
}

// Cuts a workspace into aligned parts. With no base it only adds up their sizes, so one function can both state a
// plan's workspace and lay it out.
class Arena {
public:
    static constexpr int64_t kAlignment = 256;

    explicit Arena(std::byte* base = nullptr) : base_(base) {}

    template <class T>
    T* take(int64_t count) {
        T* part = base_ != nullptr ? reinterpret_cast<T*>(base_ + used_) : nullptr;
        used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
        return part;
    }
    int64_t used() const { return used_; }

private:
    std::byte* base_;
    int64_t used_ = 0;
};

}  // namespace moeblas::impl
