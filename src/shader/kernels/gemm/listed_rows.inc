// Finds a product's rows in the list of tile_list.inc, or without a list, takes them all in order. q8_1_operands.inc
// has the other way, and defines the same names.

FUNCTION Tile find_tile(Params own, uint index, uint tile_rows) {
    GemmParams a = gemm_params(own);
    uint first = index * tile_rows;
    uint4 tile = load128(readable(a, a.list, tile_at(a.list, least(index, a.count - 1u))));
    if (!given(a.list)) tile = make_uint4(0u, first, least(tile_rows, a.count - first), first);
    if (index >= (given(a.list) ? a.count : ceil_div(a.count, tile_rows))) tile.z = 0u;
    return make_tile(tile.x, tile.y, tile.z, tile.w);
}

// Rows past the tile repeat its last.
FUNCTION uint position_in(Params a, Tile tile, uint row) {
    uint position = tile.first + least(row, tile.rows - 1u);
    if (given(a.list)) position = load_word(a.list, position);
    return position;
}

// What open_row takes.
FUNCTION uint input_of(Tile tile, uint row, uint position) { return position; }

// The rows up to the last that is not padding. All threads call this, once the positions are in the shared words.
FUNCTION uint count_rows(Shared s, Tile tile) { return tile.rows; }
