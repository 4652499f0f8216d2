// What the plug-in asks of Linux's memory manager.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

namespace moeblas::ggml {

class Pages {
public:
    // Takes no memory until it is written.
    static Pages reserve(size_t bytes);
    // The same pages of a file at another address, which outlives the first. Empty unless they are a shared mapping.
    static std::optional<Pages> second_mapping(const void* data, size_t bytes);

    std::byte* data() const { return data_.get(); }

private:
    Pages(void* mapping, size_t bytes, size_t offset);

    std::shared_ptr<std::byte> data_;
};

// Takes a shared mapping's pages out of this process's resident set. They come back if they are read again.
void release_shared_pages(const void* data, size_t bytes);

void ask_for_huge_pages(void* data, size_t bytes);

// What the machine can give without swapping, and at most a container's limit.
size_t available_memory();

// Whether addresses would run out before memory does, as under `ulimit -v`, or where the system never overcommits.
bool addresses_are_scarce();

}  // namespace moeblas::ggml
