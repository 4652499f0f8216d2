#include "os/libraries.hpp"

#include <dlfcn.h>

namespace moeblas::impl {

void* load_library(const char* name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

void* library_symbol(void* library, const char* name) { return library != nullptr ? dlsym(library, name) : nullptr; }

void* program_symbol(const char* name) { return dlsym(RTLD_DEFAULT, name); }

}  // namespace moeblas::impl
