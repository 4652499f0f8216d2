// From a channel's sums to its result: the expert's scale, the bias, and the activation function.
#include "activations.inc"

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
    return kMatrices == 2u || given(a.gate) ? result * up_factor(function, value, a.first, a.second) : result;
}

FUNCTION bool adds_to_output(GemmParams a) { return (a.mode & kAffine) != 0u && a.second != 0.0f; }
