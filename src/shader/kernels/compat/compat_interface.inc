// As interface.inc, for moeblas/compat.h. The fields are those of backend/compat/operands.hpp and of GemmParams.

// Of a Matrix. `stride` is the one of its two that is not 1.
#define STORAGE_FIELDS \
    uint stride; \
    uint expert_stride_low; \
    uint expert_stride_high; \
    uint scale_rows; \
    uint scale_depth; \
    uint scale_expert_stride; \
    uint scale_row_stride; \
    uint scale_depth_stride;

VALUE(kTableTileRows, 32)  // MOEBLAS_TILE_ROWS
#define TABLE_FIELDS \
    uint dialect; \
    uint block_rows; \
    uint capacity; \
    uint tokens; \
    uint top_k;

STRUCT(StridedParams) {
    Ptr matrix;
    Ptr table;  // of scales
    Ptr prepared;
    Ptr list;
    Ptr y;
    Ptr bias;
    Ptr gate_bias;
    uint n;
    uint columns;
    uint count;
    uint divisor;
    uint y_stride;
    uint bias_stride;
    uint gate_bias_stride;
    uint mode;
    float first;
    float second;
    STORAGE_FIELDS
};

STRUCT(Q81GemmParams) {
    Ptr weights;
    Ptr weight_scales;
    Ptr codes;
    Ptr scales;
    Ptr sums;
    Ptr tile_positions;
    Ptr tile_experts;
    Ptr tile_count;
    Ptr sorted_rows;
    Ptr y;
    uint experts;
    uint pairs;
    uint n;
    uint blocks;
    uint count;  // the table's capacity, in tiles
    uint first_strip;
    uint strips;
    uint y_stride;
    uint mode;
};

STRUCT(WriteTableParams) {
    Ptr rows;
    Ptr experts;
    Ptr count;
    Ptr offsets;
    Ptr positions;
    Ptr routing_weights;
    Ptr weights;
    Ptr clear;
    uint expert_count;
    uint pad_unused;
    uint routing_stride;
    uint clear_low;  // in steps of 2 bytes
    uint clear_high;
    uint groups;
    TABLE_FIELDS
};

STRUCT(ReadTableParams) {
    Ptr rows;
    Ptr experts;
    Ptr count;
    Ptr sorted_rows;
    Ptr ids;
    uint expert_count;
    uint slice;  // pairs that one group finds
    TABLE_FIELDS
};

STRUCT(QuantizeParams) {
    Ptr rows;
    Ptr count;
    Ptr x;
    Ptr codes;
    Ptr scales;
    Ptr sums;
    uint columns;
    uint divisor;
    uint x_element;
    uint x_stride;
    TABLE_FIELDS
};

STRUCT(WidenParams) {
    Ptr matrix;
    Ptr table;
    Ptr readable;  // any word that nothing writes
    Ptr y;
    uint rows;
    uint columns;
    uint y_stride;
    uint encoding;
    uint along_k;
    STORAGE_FIELDS
};

STRUCT(ScatterParams) {
    Ptr parts;
    Ptr sorted_rows;
    Ptr weights;
    Ptr y;
    uint rows;   // of y
    uint slots;  // pairs to each
    uint columns;
    uint combine;
    uint parts_stride;
    uint y_element;
    uint y_stride;
    uint column_stride;
};
