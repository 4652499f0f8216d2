// Shared libraries that are found while the program runs, so that the library starts where they are absent.
#pragma once

namespace moeblas::impl {

// Null if it is not installed. It is never unloaded.
void* load_library(const char* name);

// Each is null if there is no such symbol.
void* library_symbol(void* library, const char* name);
void* program_symbol(const char* name);

}  // namespace moeblas::impl
