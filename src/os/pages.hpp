// Memory straight from the system: zeroed, on huge pages where there are any, and not yet touched.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moeblas::impl {

class Pages {
public:
    static int64_t page_bytes();

    explicit Pages(int64_t bytes);
    ~Pages();
    Pages(const Pages&) = delete;
    Pages& operator=(const Pages&) = delete;

    std::byte* data() const { return data_; }
    int64_t bytes() const { return bytes_; }

    // Asks for whole, untouched pages to come from a NUMA node for as long as it has room.
    void prefer_node(int64_t offset, int64_t bytes, int node) const;

private:
    std::byte *mapping_ = nullptr, *data_ = nullptr;
    int64_t mapped_ = 0, bytes_;
};

int64_t main_memory_bytes();

// Aligned to a cache line, and released with std::free.
void* allocate_buffer(int64_t bytes);

}  // namespace moeblas::impl
