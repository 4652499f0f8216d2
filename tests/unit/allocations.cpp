#include "unit/allocations.hpp"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace {
std::atomic<int64_t> count;
}  // namespace

int64_t moeblas::test::allocations() { return count; }

// The array and nothrow forms call these.
void* operator new(size_t bytes, std::align_val_t alignment) {
    ++count;
    void* memory = nullptr;
    if (posix_memalign(&memory, std::max(static_cast<size_t>(alignment), sizeof(void*)), bytes) != 0)
        throw std::bad_alloc();
    return memory;
}
void* operator new(size_t bytes) { return operator new (bytes, std::align_val_t{alignof(std::max_align_t)}); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
