#include "api/guard.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <span>

namespace moeblas::impl {
namespace {

// Fixed, so that running out of memory can be reported.
thread_local std::array<char, 4096> last_error;

moeblas_status record(const char* call, moeblas_status status, const char* what) {
    *fmt::format_to_n(last_error.data(), last_error.size() - 1, "{}: {}", call, what).out = '\0';
    return status;
}

size_t stated_size(const void* object, size_t known_bytes, const char* name) {
    constexpr size_t kLargest = 4096;
    require(object != nullptr, "{} must not be NULL", name);
    const size_t size = *static_cast<const size_t*>(object);
    require(size >= sizeof(size_t) && size <= kLargest && size % alignof(size_t) == 0,
            "{}.struct_size must be the struct's sizeof ({} in this version), but is {}", name, known_bytes, size);
    return size;
}

}  // namespace

moeblas_status record_exception(const char* call) noexcept {
    try {
        throw;
    } catch (const Error& error) {
        return record(call, error.status(), error.what());
    } catch (const std::bad_alloc&) {
        return record(call, MOEBLAS_OUT_OF_MEMORY, "out of host memory");
    } catch (const std::exception& error) {
        return record(call, MOEBLAS_INTERNAL_ERROR, error.what());
    } catch (...) {
        return record(call, MOEBLAS_INTERNAL_ERROR, "an unknown exception");
    }
}

void read_struct_bytes(const void* from, void* to, size_t known_bytes, const char* name) {
    const std::span bytes(static_cast<const unsigned char*>(from), stated_size(from, known_bytes, name));
    const size_t shared = std::min(bytes.size(), known_bytes);
    if (std::ranges::any_of(bytes.subspan(shared), [](unsigned char byte) { return byte != 0; })) {
        fail(MOEBLAS_UNSUPPORTED, "{} sets fields that version {} lacks: it knows {} of the struct's {} bytes", name,
             MOEBLAS_VERSION, known_bytes, bytes.size());
    }
    std::memcpy(to, from, shared);
}

void write_struct_bytes(const void* from, void* to, size_t known_bytes, const char* name) {
    const size_t size = stated_size(to, known_bytes, name);
    std::memset(to, 0, size);
    std::memcpy(to, from, std::min(size, known_bytes));
    std::memcpy(to, &size, sizeof(size));
}

}  // namespace moeblas::impl

const char* moeblas_version() { return MOEBLAS_VERSION; }

const char* moeblas_last_error() { return moeblas::impl::last_error.data(); }
