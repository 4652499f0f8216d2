// The usual operands of a product: packed weights and prepared activations.
//
// A file of operands defines the names below. A Source is one channel's weights, and a Row one pair's activations.
// A load computes nothing from what it reads, or a kernel could not work while it waits: that is left to a decode.

#define Arguments ProductArguments
#define Loaded Record

STRUCT(Source) {
    Ptr strip;
    Ptr codebook;
    uint lane;
    bool is_gate;
};

FUNCTION ProductArguments product_arguments(Arguments a) { return a; }

// Matrix 1 is the gate. `index` counts the item's strips.
FUNCTION Source open_source(Arguments a, Item item, uint matrix, uint index, uint lane) {
    Source source;
    source.strip = strip_at(matrix == 0u ? a.weights : a.gate, item_strip(item, index) - a.first_strip, a.blocks);
    source.codebook = a.codebook;
    source.lane = lane;
    source.is_gate = kMatrices == 2u && matrix != 0u;
    return source;
}

#ifndef WEIGHT_IMAGES
FUNCTION Loaded load_block(Source source, uint block) { return load_record(source.strip, block, source.lane); }
#endif
FUNCTION Operand decode_block(Source source, Loaded loaded) { return decode(loaded, source.lane, source.codebook); }

#define Row PreparedRow
FUNCTION Row open_row(Arguments a, uint position) { return open_prepared(a.prepared, position / a.divisor, a.blocks); }
#define load_input load_activations
#define decode_input(x) x
