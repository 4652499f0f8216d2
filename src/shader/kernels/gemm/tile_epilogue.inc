// Finishes a tile's rows. Their sums lie in shared memory, kResultStride quads apart, and the words there hold the
// tile's positions, or kAbsent for padding. A thread has four neighbouring channels, so stores are wide and contiguous.

VALUE(kOutputQuads, kOutputs / 4u)

FUNCTION void find_channels(GemmParams a, WorkTile work, IN_OUT(Channel, channels, 4)) {
    UNROLL for (uint i = 0u; i < 4u; ++i) channels[i] = find_channel(a, work, thread_index() % kOutputQuads * 4u + i);
}

// `count` rows, from the tile's row `first` on.
FUNCTION void finish_rows(GemmParams a, Shared s, IN_OUT(Channel, channels, 4), uint first, uint count) {
    bool plain = kMatrices == 1u && !given(a.gate) && (a.mode & (15u << kActivationShift)) == 0u;
    uint element = a.mode & 3u;
    uint rows = channels[0].wanted ? count : 0u;
    uint columns = a.n - channels[0].index;
    ROLLED for (uint row = thread_index() / kOutputQuads; row < rows; row += kThreads / kOutputQuads) {
        uint position = WORD(s, first + row);
        if (position == kAbsent) continue;
        uint quad = row * kResultStride + thread_index() % kOutputQuads;
        float4 sums = as_floats(load_quad(s, quad));
        float4 values;
        if (plain) {
            values = make_float4(scale_sum(channels[0], sums.x), scale_sum(channels[1], sums.y),
                                 scale_sum(channels[2], sums.z), scale_sum(channels[3], sums.w));
        } else {
            float4 gates = kMatrices == 2u ? as_floats(load_quad(s, quad + kOutputQuads)) : sums;
            values = make_float4(finish(a, channels[0], position, sums.x, gates.x),
                                 finish(a, channels[1], position, sums.y, gates.y),
                                 finish(a, channels[2], position, sums.z, gates.z),
                                 finish(a, channels[3], position, sums.w, gates.w));
        }
        Ptr at = element_at(a.y, element, position, a.y_stride, channels[0].index);
        if (adds_to_output(a)) {
            float4 old = load_four(at, element, columns);
            values = make_float4(fused(a.second, old.x, values.x), fused(a.second, old.y, values.y),
                                 fused(a.second, old.z, values.z), fused(a.second, old.w, values.w));
        }
        store_four(at, element, columns, values);
    }
}
