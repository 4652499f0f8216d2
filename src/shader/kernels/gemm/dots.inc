// One lane's dot products. Every product kernel adds along K in this order, group by group, so that a token has the
// same bits in all of them:
//
//     sum = fused(dot * x.scale, w.scale, sum)
//     sum = fused(the sum of x's codes * x.scale, -w.minimum, sum)     where there are minimums
//
// After the last block come the residuals of those that have one, in the same order and in the same way.
// An integer dot is exact, however it is computed. An f32 one runs from a block's first value to its last.

#ifdef FLOAT_OPERANDS
#define Dot float
#define ZERO_DOT 0.0f
FUNCTION float add_dot(uint4 left, uint4 right, float sum) {
    float4 w = as_floats(left);
    float4 x = as_floats(right);
    return fused(w.w, x.w, fused(w.z, x.z, fused(w.y, x.y, fused(w.x, x.x, sum))));
}
#else
#define Dot int
#define ZERO_DOT 0
FUNCTION int add_dot(uint4 w, uint4 x, int sum) {
    return dot_bytes(w.w, x.w, dot_bytes(w.z, x.z, dot_bytes(w.y, x.y, dot_bytes(w.x, x.x, sum))));
}
#endif

VALUE(kGroupQuads, BLOCK_QUADS / kGroups)

FUNCTION float group_dot(Operand w, Activations x, uint group) {
    Dot sum = ZERO_DOT;
    UNROLL for (uint i = 0u; i < kGroupQuads; ++i) {
        sum = add_dot(w.quads[group * kGroupQuads + i], x.quads[group * kGroupQuads + i], sum);
    }
    return to_float(sum) * x.scale;
}

FUNCTION float group_sum(Activations x, uint group) {
#ifdef GIVEN_SUMS
    return x.sum;
#else
    Dot sum = ZERO_DOT;
    UNROLL for (uint i = 0u; i < kGroupQuads; ++i) {
        sum = add_dot(make_uint4(EACH_BYTE, EACH_BYTE, EACH_BYTE, EACH_BYTE), x.quads[group * kGroupQuads + i], sum);
    }
    return to_float(sum) * x.scale;
#endif
}
