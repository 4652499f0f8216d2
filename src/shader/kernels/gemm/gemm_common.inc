// What every GEMM kernel starts with: its operands, the scheduler and the epilogue.
#include "elements.inc"
#include "prepared.inc"
#include "dequantize.inc"
#include "dots.inc"
#include "tile_list.inc"

// An M tile and some strips of its expert, which are counted over the whole tensor.
STRUCT(WorkTile) {
    Tile tile;
    uint expert_strip;  // the expert's first
    uint first_strip;   // the work tile's first
    uint begin;         // the work tile's strips that exist, and lie in this dispatch's piece of the tensor
    uint end;
};

// lavapipe 26 makes a load whose address all lanes share even in a branch that none takes. So such a load
// has no branch, and an operand that is left out is stood in for.
FUNCTION Ptr readable(GemmParams a, Ptr optional, Ptr at) { return given(optional) ? at : a.prepared; }

// A strip that is not the work tile's to compute is stood in for by one that is.
FUNCTION uint work_strip(WorkTile work, uint index) {
    return least(most(work.first_strip + index, work.begin), work.end - 1u);
}

// Parameters with nothing optional, for operands that have parameters of their own.
FUNCTION GemmParams plain_gemm_params(Ptr prepared, Ptr list, Ptr y, uint n, uint count, uint y_stride, uint mode) {
    GemmParams a;
    a.gate = a.bias = a.gate_bias = a.scales = a.gate_scales = NO_PTR;
    a.bias_stride = a.gate_bias_stride = a.first_strip = 0u;
    a.first = a.second = 0.0f;
    a.strips = kAbsent;
    a.prepared = prepared;
    a.list = list;
    a.y = y;
    a.n = n;
    a.count = count;
    a.y_stride = y_stride;
    a.mode = mode;
    return a;
}

#if defined(STRIDED)
#include "strided_operands.inc"
#include "listed_rows.inc"
#elif defined(GIVEN_SUMS)
#include "q8_1_operands.inc"
#else
#include "packed_operands.inc"
#include "listed_rows.inc"
#endif

#include "scheduler.inc"
#include "epilogue.inc"
