// Adds up each token's weighted products, in slot order.
//
// Tile: a thread takes four columns of one token, and loads four slots at a time.
// Bound: by memory.
#include "elements.inc"

#define Params CombineParams

FUNCTION void run(Params a, Shared s) {
    uint fours = ceil_div(a.columns, 4u);
    uint index = group_index() * kThreads + thread_index();
    uint token = index / fours;
    uint column = index % fours * 4u;
    if (token >= a.tokens) return;

    float4 addend = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    float4 sum = addend;
    if (given(a.addend)) {
        addend = load_four(element_at(a.addend, a.addend_element, token, a.addend_stride, column), a.addend_element,
                           a.columns - column);
    }
    ROLLED for (uint first = 0u; first < a.top_k; first += 4u) {
        // An absent pair's part is loaded too, so that no load waits for an id. It is not used.
        float4 parts[4];
        float weights[4];
        bool present[4];
        UNROLL for (uint i = 0u; i < 4u; ++i) {
            uint slot = least(first + i, a.top_k - 1u);
            parts[i] = as_floats(load128(word_at(a.parts, token * a.top_k + slot, 4u * fours, column)));
            weights[i] = 1.0f;
            if (given(a.weights)) weights[i] = load_float(a.weights, token, a.weights_stride, slot);
        }
        UNROLL for (uint i = 0u; i < 4u; ++i) {
            present[i] = EXPERT_OF(a, token, least(first + i, a.top_k - 1u)) != kAbsent;
        }
        UNROLL for (uint i = 0u; i < 4u; ++i) {
            if (first + i >= a.top_k || !present[i]) continue;
            sum = make_float4(fused(weights[i], parts[i].x, sum.x), fused(weights[i], parts[i].y, sum.y),
                              fused(weights[i], parts[i].z, sum.z), fused(weights[i], parts[i].w, sum.w));
        }
    }
    store_four(element_at(a.y, a.y_element, token, a.y_stride, column), a.y_element, a.columns - column, sum + addend);
}
