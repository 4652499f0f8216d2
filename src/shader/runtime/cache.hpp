// Compiled kernels on disk, a file each. The cache is only ever a shortcut, so nothing here fails.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace moeblas::impl::shader {

// 64 bits that stand for `bytes`, and for whatever gave `before`.
uint64_t fingerprint(std::string_view bytes, uint64_t before = 0xcbf29ce484222325);

// Nothing, if the entry is absent or damaged.
std::string load_cached(uint64_t key);
void store_cached(uint64_t key, std::string_view binary);

}  // namespace moeblas::impl::shader
