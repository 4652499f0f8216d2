#include "pages.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>

namespace moeblas::ggml {
namespace {

size_t offset_in_page(const void* data) { return reinterpret_cast<uintptr_t>(data) % sysconf(_SC_PAGESIZE); }

void* page_start(const void* data) { return const_cast<char*>(static_cast<const char*>(data)) - offset_in_page(data); }

size_t number_in(const std::filesystem::path& file) {
    size_t number = 0;
    return std::ifstream(file) >> number ? number : SIZE_MAX;
}

// The tightest limit of this process's control group and those above it.
size_t group_limit() {
    size_t limit = number_in("/sys/fs/cgroup/memory/memory.limit_in_bytes");
    std::ifstream groups("/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
        if (!line.starts_with("0::")) continue;
        std::filesystem::path folder = "/sys/fs/cgroup";
        for (const auto& step : std::filesystem::path(line.substr(3))) {
            folder /= step.relative_path();
            limit = std::min(limit, number_in(folder / "memory.max"));
        }
    }
    return limit;
}

}  // namespace

Pages::Pages(void* mapping, size_t bytes, size_t offset)
    : data_(static_cast<std::byte*>(mapping) + offset, [=](std::byte*) { munmap(mapping, bytes); }) {}

Pages Pages::reserve(size_t bytes) {
    void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        throw std::system_error(errno, std::generic_category(), "cannot reserve " + std::to_string(bytes) + " bytes");
    return {mapping, bytes, 0};
}

std::optional<Pages> Pages::second_mapping(const void* data, size_t bytes) {
    const size_t offset = offset_in_page(data);
    // An old size of 0 asks for a duplicate, which the kernel refuses for private memory.
    void* mapping = mremap(page_start(data), 0, offset + bytes, MREMAP_MAYMOVE);
    if (mapping == MAP_FAILED) return std::nullopt;
    return Pages(mapping, offset + bytes, offset);
}

void release_shared_pages(const void* data, size_t bytes) {
    madvise(page_start(data), offset_in_page(data) + bytes, MADV_DONTNEED);
}

void ask_for_huge_pages(void* data, size_t bytes) { madvise(data, bytes, MADV_HUGEPAGE); }

size_t available_memory() {
    std::ifstream lines("/proc/meminfo");
    std::string word;
    while (lines >> word && word != "MemAvailable:") continue;
    size_t kilobytes = 0;
    return std::min(lines >> kilobytes ? kilobytes * 1024 : SIZE_MAX, group_limit());
}

bool addresses_are_scarce() {
    // A packed model takes addresses three times: for the file, for the host's buffer and for the copy.
    for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
        rlimit limit{};
        if (getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY &&
            limit.rlim_cur / 3 < available_memory())
            return true;
    }
    constexpr size_t kNeverOvercommit = 2;
    return number_in("/proc/sys/vm/overcommit_memory") == kNeverOvercommit;
}

}  // namespace moeblas::ggml
