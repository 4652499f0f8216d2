#include "os/pages.hpp"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "base/error.hpp"
#include "base/sizes.hpp"

namespace moeblas::impl {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int kMaxNodes = 1024;

[[noreturn]] void out_of_memory(int64_t bytes) {
    fail(MOEBLAS_OUT_OF_MEMORY, "cannot allocate {} bytes of main memory", bytes);
}

// Only advice: where the system has no huge pages, small ones do.
void ask_for_huge_pages(void* aligned, int64_t bytes) {
    if (bytes >= kHugePage) madvise(aligned, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace

int64_t Pages::page_bytes() { return sysconf(_SC_PAGESIZE); }

Pages::Pages(int64_t bytes) : bytes_(bytes) {
    // The slack for alignment is never touched, so it takes addresses and no memory.
    const int64_t alignment = bytes >= kHugePage ? kHugePage : 1;
    mapped_ = bytes + alignment - 1;
    void* mapping = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) out_of_memory(bytes);
    mapping_ = static_cast<std::byte*>(mapping);
    data_ = mapping_ + (-reinterpret_cast<uintptr_t>(mapping) & (alignment - 1));
    ask_for_huge_pages(data_, bytes);
}

Pages::~Pages() { munmap(mapping_, mapped_); }

void Pages::prefer_node(int64_t offset, int64_t bytes, int node) const {
    require(node >= 0 && node < kMaxNodes, "a NUMA node must be -1 or from 0 to {}, got {}", kMaxNodes - 1, node);
    std::bitset<kMaxNodes> nodes;
    nodes.set(node);
    if (syscall(SYS_mbind, data_ + offset, bytes, MPOL_PREFERRED, &nodes, kMaxNodes + 1, 0) == 0) return;
    const int error = errno;
    require(error != EINVAL, "this process can use no memory on NUMA node {}", node);
    fail(MOEBLAS_UNSUPPORTED, "cannot place pages on NUMA node {}: {}", node, std::strerror(error));
}

int64_t main_memory_bytes() { return sysconf(_SC_PHYS_PAGES) * Pages::page_bytes(); }

void* allocate_buffer(int64_t bytes) {
    constexpr int64_t kBufferAlignment = 256;  // as on a GPU
    void* buffer = nullptr;
    const int64_t alignment = bytes >= kHugePage ? kHugePage : kBufferAlignment;
    if (posix_memalign(&buffer, alignment, std::max<int64_t>(bytes, 1)) != 0) out_of_memory(bytes);
    ask_for_huge_pages(buffer, bytes);
    return buffer;
}

}  // namespace moeblas::impl
