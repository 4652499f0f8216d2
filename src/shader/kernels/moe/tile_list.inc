// A product's list of work, which is made on the device. From `list` on lie the pairs' positions, grouped by expert.
// Before it, backwards, lie the tiles, so that one pointer serves for both. A tile that is not needed has no rows.
//
//     | ... | tile 1 | tile 0 | expert 0's positions | expert 1's | ... |
//                             ^ list

STRUCT(Tile) {
    uint expert;
    uint first;  // in the positions
    uint rows;
    uint position;  // the first row's; valid where tiles have one row
};

FUNCTION Tile make_tile(uint expert, uint first, uint rows, uint position) {
    Tile tile;
    tile.expert = expert;
    tile.first = first;
    tile.rows = rows;
    tile.position = position;
    return tile;
}

FUNCTION Ptr tile_at(Ptr list, uint index) { return list - wide(index + 1u) * wide(16u); }

FUNCTION void store_tile(Ptr list, uint index, uint expert, uint first, uint rows, uint position) {
    store128(tile_at(list, index), make_uint4(expert, first, rows, position));
}
