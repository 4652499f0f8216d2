// What the product kernels share: finding a group's work, and the epilogue.
#include "elements.inc"
#include "prepared.inc"
#include "dequantize.inc"
#include "dots.inc"
#include "tile_list.inc"

// A tile and some strips of its expert, which are counted over the whole tensor.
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

// Arguments with nothing optional, for operands that have arguments of their own.
FUNCTION GemmParams plain_gemm_params(Ptr prepared, Ptr list, Ptr y, uint n, uint count, uint y_stride,
    uint mode) {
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

FUNCTION WorkTile find_work_tile(Params own, uint tile_rows, uint work_strips) {
    GemmParams a = gemm_params(own);
    uint strips = ceil_div(a.n, 32u);
    uint n_tiles = ceil_div(strips, work_strips);
    uint band = a.mode >> kBandShift;
    uint rest = group_index() >> band;
    WorkTile work;
    work.tile = find_tile(own, ((rest / n_tiles) << band) + (group_index() & ((1u << band) - 1u)), tile_rows);
    work.expert_strip = work.tile.expert * strips;
    work.first_strip = work.expert_strip + rest % n_tiles * work_strips;
    work.begin = most(work.first_strip, a.first_strip);
    work.end = least(least(work.first_strip + work_strips, work.expert_strip + strips), a.first_strip + a.strips);
    return work;
}

FUNCTION bool is_empty(WorkTile work) { return work.tile.rows == 0u || work.begin >= work.end; }

// ---- The epilogue. The numbers of the functions are those of moeblas_activation.

// These keep a NaN, which min and max need not. They ask its bits, since NVIDIA's Vulkan compiler turns a choice by one
// comparison into a min or max.
FUNCTION float at_most(float value, float limit) { return is_number(value) && value > limit ? limit : value; }
FUNCTION float at_least(float value, float limit) { return is_number(value) && value < limit ? limit : value; }
FUNCTION float times_sigmoid(float value, float z) { return value * (1.0f / (1.0f + exp(-z))); }

// The normal distribution, to 1e-7, by formula 7.1.26 of Abramowitz and Stegun. GLSL has no erf.
FUNCTION float normal_below(float x) {
    float t = 1.0f / fused(0.23164189f, fabs(x), 1.0f);
    float series = fused(fused(fused(fused(1.061405429f, t, -1.453152027f), t, 1.421413741f), t, -0.284496736f), t,
        0.254829592f);
    float twice_tail = series * t * exp(-0.5f * x * x);
    return x < 0.0f ? 0.5f * twice_tail : fused(-0.5f, twice_tail, 1.0f);
}

FUNCTION float activate(uint function, float g, float limit, float alpha) {
    if (function == 0u) return g;
    if (function == 2u) return g * normal_below(g);
    if (function == 4u) return at_least(g, 0.0f);
    if (function == 5u) return at_least(g, 0.0f) * g;
    if (function == 6u || function == 8u) g = at_most(g, limit);
    float slope = function == 3u ? fused(0.071354816f * g, g, 1.5957691f) : function == 8u ? alpha : 1.0f;
    float value = times_sigmoid(g, slope * g);
    return function == 7u ? at_most(value, limit) : value;
}

FUNCTION float up_factor(uint function, float u, float limit) {
    if (function < 6u) return u;
    return at_least(at_most(u, limit), -limit) + (function == 8u ? 1.0f : 0.0f);
}

// What all rows of one channel have in common.
STRUCT(Channel) {
    bool wanted;
    uint index;
    float scale;
    float bias;
    float gate_scale;
    float gate_bias;
};

FUNCTION float load_or(GemmParams a, float otherwise, Ptr matrix, uint row, uint stride, uint column) {
    float value = as_float(load32(readable(a, matrix, word_at(matrix, row, stride, column))));
    return given(matrix) ? value : otherwise;
}

FUNCTION Channel find_channel(GemmParams a, WorkTile work, uint offset) {
    Channel channel;
    uint strip = work.first_strip + offset / 32u;
    channel.index = (work.first_strip - work.expert_strip) * 32u + offset;
    channel.wanted = strip >= work.begin && strip < work.end && channel.index < a.n;
    uint column = least(channel.index, a.n - 1u);
    uint expert = work.tile.expert;
    channel.scale = load_or(a, (a.mode & kAffine) != 0u ? a.first : 1.0f, a.scales, 0u, 0u, expert);
    channel.bias = load_or(a, 0.0f, a.bias, expert, a.bias_stride, column);
    channel.gate_scale = load_or(a, 1.0f, a.gate_scales, 0u, 0u, expert);
    channel.gate_bias = load_or(a, 0.0f, a.gate_bias, expert, a.gate_bias_stride, column);
    return channel;
}

FUNCTION float scale_sum(Channel channel, float sum) { return fused(sum, channel.scale, channel.bias); }

FUNCTION float finish(GemmParams a, Channel channel, uint position, float sum, float gate_sum) {
    uint function = (a.mode >> kActivationShift) & 15u;
    float value = scale_sum(channel, sum);
    float gate = value;
    if (kMatrices == 2u) {
        gate = fused(gate_sum, channel.gate_scale, channel.gate_bias);
    } else if (given(a.gate)) {
        gate = load_float(a.gate, position, a.n, least(channel.index, a.n - 1u));
    }
    float result = activate(function, gate, a.first, a.second);
    return kMatrices == 2u || given(a.gate) ? result * up_factor(function, value, a.first) : result;
}

FUNCTION bool adds_to_output(GemmParams a) { return (a.mode & kAffine) != 0u && a.second != 0.0f; }
