// The product for one row at a time.
//
// Tile: one pair by one strip of 32 channels, or by a strip each of gate and up. A lane has a channel, and teams of 32
//   lanes take turns along K, kDepth blocks each a round. They leave each group's two factors in shared memory, and one
//   team adds them up in order. So K is read in parallel, and yet the sum has the bits that tile.inc gives it.
// Bound: by memory.
#ifndef IN_PLACE
#define FEW_REGISTERS  // see step_at; weights in place are slower with it
#endif
#include "product.inc"

VALUE(kTeams, kThreads / 32u / kMatrices)  // to a matrix
VALUE(kRound, kTeams * kDepth)
VALUE(kTerms, kGroups * (1u + kMinimums))  // to a block

FUNCTION void store_terms(Shared s, uint at, Operand w, Activations x) {
    UNROLL for (uint group = 0u; group < kGroups; ++group) {
        Dot sum = ZERO_DOT;
        UNROLL for (uint i = 0u; i < kGroupQuads; ++i) {
            sum = add_dot(w.quads[group * kGroupQuads + i], x.quads[group * kGroupQuads + i], sum);
        }
        uint term = at + 32u * group * (1u + kMinimums);
        PAIR(s, term) = make_float2(to_float(sum) * x.scale, w.scale[group]);
        if (kMinimums != 0u) PAIR(s, term + 32u) = make_float2(group_sum(x, group), -w.minimum[group]);
    }
}

FUNCTION float add_term(Shared s, uint at, float sum) {
    float2 factors = PAIR(s, at);
    return fused(factors.x, factors.y, sum);
}

FUNCTION float add_terms(Shared s, uint at, uint count, float sum) {
    uint term = 0u;
    ROLLED for (; term + 8u <= count; term += 8u) {
        UNROLL for (uint i = 0u; i < 8u; ++i) sum = add_term(s, at + 32u * (term + i), sum);
    }
    ROLLED for (; term < count; ++term) sum = add_term(s, at + 32u * term, sum);
    return sum;
}

FUNCTION float4 four_results(Shared s, uint four) {
    uint at = 32u + 4u * four;
    return as_floats(make_uint4(WORD(s, at), WORD(s, at + 1u), WORD(s, at + 2u), WORD(s, at + 3u)));
}

FUNCTION void store_result(ProductArguments a, Channel channel, uint position, float value) {
    uint element = a.mode & 3u;
    Ptr at = element_at(a.y, element, position, a.y_stride, channel.index);
    if (adds_to_output(a)) value = fused(a.second, load_element(at, element), value);
    store_element(at, element, value);
}

FUNCTION void run(Arguments own, Shared s RUN_IMAGES) {
    ProductArguments a = product_arguments(own);
    Item item = find_item(own, 1u, 1u);
    if (is_empty(item)) return;
    uint thread = thread_index();
    uint lane = thread % 32u;
    uint team = thread / 32u % kTeams;
    uint matrix = thread / 32u / kTeams;
    uint position = item.tile.position;
    Source source = open_source(own, item, matrix, 0u, lane);
    Row row = open_row(own, position);
    Channel channel = find_channel(a, item, lane);
    uint terms = matrix * kRound * kTerms * 32u + lane;

    float sum = 0.0f;
    ROLLED for (uint first = 0u; first < a.blocks; first += kRound) {
        Loaded records[kDepth];
        UNROLL for (uint i = 0u; i < kDepth; ++i) {
            records[i] = load_block(source, least(first + i * kTeams + team, a.blocks - 1u));
        }
        UNROLL for (uint i = 0u; i < kDepth; ++i) {
            Activations x = decode_input(load_input(row, least(first + i * kTeams + team, a.blocks - 1u)));
            store_terms(s, terms + (i * kTeams + team) * kTerms * 32u, decode_block(source, records[i]), x);
        }
        sync_group();
        if (team == 0u) sum = add_terms(s, terms, least(kRound, a.blocks - first) * kTerms, sum);
        sync_group();
    }

    if (kMatrices == 2u) {
        if (team == 0u && matrix == 1u) WORD(s, lane) = as_uint(sum);
        sync_group();
    }
    bool prepares = (a.mode & kPrepares) != 0u;
    if (thread < 32u && channel.wanted) {
        float value = finish(a, channel, position, sum, kMatrices == 2u ? as_float(WORD(s, lane)) : 0.0f);
        WORD(s, 32u + lane) = as_uint(value);
        if (!prepares) store_result(a, channel, position, value);
    }
    sync_group();
    if (prepares && thread < 8u) {
        uint largest = 0u;
        UNROLL for (uint four = 0u; four < 8u; ++four) largest = most(largest, largest_size(four_results(s, four)));
        uint blocks = a.channels / 32u;
        uint four = (item.first_strip - item.expert_strip) * 8u + thread;
        store_prepared(prepared_row(a.y, position, blocks), blocks, four, four_results(s, thread), largest);
    }
    end_group();
}
