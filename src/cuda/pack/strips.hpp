// Moves one strip between planes and the packed form, on the host.
#pragma once

#include <cstdint>
#include <vector>

#include "layout/planes.hpp"

namespace moeblas::impl::cuda {

// `rows` has kStripN rows, with room for whole chunks. What lies past the matrix's edge must be zero.
void pack_strip(const Layout& layout, PlaneRows& rows, int64_t chunks, uint8_t* strip);
void unpack_strip(const Layout& layout, const uint8_t* strip, int64_t chunks, PlaneRows& rows);

// E8M0 and f32 span all of bf16's range, which leaves no room for the gain that makes decoding a single multiplication.
// Real models stay within 2^-63 to 2^23, where there is room. Weights that do not, or that have E4M3's NaN, take a
// slower way.
bool is_extreme(const Layout& layout, const Planes& row, int64_t columns);

// Empty for a layout that has none.
std::vector<uint8_t> pack_codebook(const Layout& layout);

}  // namespace moeblas::impl::cuda
