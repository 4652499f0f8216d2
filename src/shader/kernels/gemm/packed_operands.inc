// The usual operands of a product: packed weights and prepared activations.
//
// A file of operands defines the names below. A Source is one channel's weights, and a Row one pair's activations.
// A load computes nothing from what it reads, or a kernel could not work while it waits: that is left to
// dequantize_block and decode_input.

#define Params GemmParams
#define Loaded Record

STRUCT(Source) {
    Ptr strip;
    Ptr codebook;
    uint lane;
    bool is_gate;
};

FUNCTION GemmParams gemm_params(Params a) { return a; }

// Matrix 1 is the gate. `index` counts the work tile's strips.
FUNCTION Source open_source(Params a, WorkTile work, uint matrix, uint index, uint lane) {
    Source source;
    source.strip = strip_at(matrix == 0u ? a.weights : a.gate, work_strip(work, index) - a.first_strip, a.blocks);
    source.codebook = a.codebook;
    source.lane = lane;
    source.is_gate = kMatrices == 2u && matrix != 0u;
    return source;
}

#ifndef WEIGHT_IMAGES
FUNCTION Loaded load_block(Source source, uint block) { return load_record(source.strip, block, source.lane); }
#endif
FUNCTION Operand dequantize_block(Source source, Loaded loaded) {
    return dequantize(loaded, source.lane, source.codebook);
}

#define Row PreparedRow
FUNCTION Row open_row(Params a, uint position) { return open_prepared(a.prepared, position / a.divisor, a.blocks); }
#define load_input load_activations
#define decode_input(x) x
