// The border between C callers and the library: exceptions stop here, and size-prefixed structs cross here.
#pragma once

#include <cstddef>

#include "base/error.hpp"

namespace moeblas::impl {

// Makes "<call>: <what>" of the exception in flight this thread's last error, and returns its status.
moeblas_status record_exception(const char* call) noexcept;

// The body of every C function that can fail: `return guard(__func__, [&] { ... });`
template <class Body>
moeblas_status guard(const char* call, Body&& body) noexcept {
    try {
        body();
        return MOEBLAS_OK;
    } catch (...) {
        return record_exception(call);
    }
}

template <class T>
T& deref(T* pointer, const char* name) {
    require(pointer != nullptr, "{} must not be NULL", name);
    return *pointer;
}

// A struct grows by whole multiples of 8 bytes with no padding among them, since callers need not zero padding.
void read_struct_bytes(const void* from, void* to, size_t known_bytes, const char* name);
void write_struct_bytes(const void* from, void* to, size_t known_bytes, const char* name);

// The fields that an older caller lacks are zero. A newer caller's must be zero, or it is asking for something that
// this version cannot do.
template <class Struct>
Struct read_struct(const Struct* from, const char* name) {
    Struct value{};
    read_struct_bytes(from, &value, sizeof(Struct), name);
    value.struct_size = sizeof(Struct);
    return value;
}

template <class Struct>
Struct read_optional_struct(const Struct* from, const char* name) {
    return from != nullptr ? read_struct(from, name) : Struct{sizeof(Struct)};
}

// Fills as much as the caller's struct_size holds, zeroes what this version does not know, and keeps struct_size.
template <class Struct>
void write_struct(Struct* to, const Struct& value, const char* name) {
    write_struct_bytes(&value, to, sizeof(Struct), name);
}

}  // namespace moeblas::impl
