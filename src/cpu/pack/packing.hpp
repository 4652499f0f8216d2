// Moves one row between a file's bit order and a chunk, through the format's planes. This defines the packed order,
// and serves any format. transposition.hpp is the fast way to the same bytes.
#pragma once

#include "cpu/pack/panel.hpp"
#include "layout/planes.hpp"

namespace moeblas::impl::cpu {

// `columns` is at most a chunk's. The rest of a last, partial step is packed as zeros.
void pack_row(const Layout& layout, const RowCodec& codec, const std::byte* from, int columns, std::byte* chunk,
              int row);
void unpack_row(const Layout& layout, const RowCodec& codec, const std::byte* chunk, int row, int columns,
                std::byte* to);

}  // namespace moeblas::impl::cpu
