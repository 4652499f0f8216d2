// Moves one strip between planes and the packed form, on the host.
#pragma once

#include <cstdint>

#include "layout/planes.hpp"

namespace moeblas::impl::cuda {

// `rows` has kStripChannels rows, with room for whole chunks. What lies past the matrix's edge must be zero.
void pack_strip(const Layout& layout, PlaneRows& rows, int64_t chunks, uint8_t* strip);
void unpack_strip(const Layout& layout, const uint8_t* strip, int64_t chunks, PlaneRows& rows);

// E8M0 spans all of bf16's range, which leaves no room for the gain that makes decoding a single multiplication. Real
// models stay within 2^-63 to 2^23, where there is room; weights that do not, take a second multiplication.
bool has_extreme_scales(const Layout& layout, const Planes& row, int64_t columns);

}  // namespace moeblas::impl::cuda
