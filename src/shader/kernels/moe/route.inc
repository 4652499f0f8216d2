// From logits to experts and weights, as moeblas/ops.h defines it.
//
// Tile: a group takes one token. Each expert counts those that rank before it, and that count is its slot.
// Bound: by latency.
#include "elements.inc"
#include "collective.inc"

#define Params RouteParams

// Shared memory: a word for each thread, the chosen experts, their scores, whether any logit is a NaN, and the ranks of
// experts and then of groups.
VALUE(kChosenAt, kThreads)
VALUE(kScoresAt, kChosenAt + 256u)
VALUE(kHasNanAt, kScoresAt + 256u)
VALUE(kRanksAt, kHasNanAt + 1u)

// Ranks are integers in the order of the floats that they stand for. NaN is minus infinity, and there is one zero.
#define STRUCK_OUT 0u
#define MINUS_INFINITY 0x007fffffu
#define LARGEST_FINITE 0xff7fffffu
FUNCTION uint to_rank(float value) {
    uint bits = as_uint(value);
    if (!is_number(value)) return MINUS_INFINITY;
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}
FUNCTION float from_rank(uint rank) { return as_float(rank >= 0x80000000u ? rank & 0x7fffffffu : ~rank); }

// These two are TokenExperts.
FUNCTION uint token_id(Params a) { return load32(word_at(a.token_ids, group_index(), a.token_ids_stride, 0u)); }
FUNCTION uint looked_up(Params a, uint expert) {
    if (!given(a.token_ids)) return expert;
    return load32(word_at(a.token_experts, token_id(a) < a.vocabulary ? token_id(a) : 0u, a.top_k, expert));
}

FUNCTION float logit(Params a, uint expert) {
    if (given(a.token_ids) && token_id(a) >= a.vocabulary) return as_float(kNanBits);
    Ptr at = element_at(a.logits, a.logits_element, group_index(), a.logits_stride, looked_up(a, expert));
    return load_element(at, a.logits_element);
}
FUNCTION uint logit_rank(Params a, uint expert) { return least(to_rank(logit(a, expert)), LARGEST_FINITE); }

// For x from 0 to 1. GLSL's logarithm is good only to an absolute error there.
FUNCTION float log_one_plus(float x) {
    float z = x / (2.0f + x);
    float series = 0.0f;
    UNROLL for (uint i = 0u; i < 8u; ++i) series = fused(series, z * z, 2.0f / to_float(15u - 2u * i));
    return series * z;
}

// `softmax` holds the largest logit and the sum of the exponentials.
FUNCTION float score(Params a, uint expert, float2 softmax) {
    uint rank = logit_rank(a, expert);
    if (rank == MINUS_INFINITY) return 0.0f;
    float x = from_rank(rank);
    if (a.scoring == kSoftmax) return exp(x - softmax.x) / softmax.y;
    float small = exp(-fabs(x));
    if (a.scoring == kSigmoid) return (x >= 0.0f ? 1.0f : small) / (1.0f + small);
    return sqrt((x > 0.0f ? x : 0.0f) + log_one_plus(small));
}

// How many of `count` ranks from `at` on come before the one at `index`, or at least `enough` if that many do.
FUNCTION uint count_better(Shared s, uint at, uint count, uint index, uint enough) {
    uint own = WORD(s, at + index);
    uint better = 0u;
    ROLLED for (uint first = 0u; first < count && better < enough; first += 8u) {
        UNROLL for (uint i = 0u; i < 8u; ++i) {
            uint other = first + i;
            uint rank = WORD(s, at + least(other, count - 1u));
            better += other < count && (rank > own || (rank == own && other < index)) ? 1u : 0u;
        }
    }
    return better;
}

FUNCTION void keep_best_groups(Params a, Shared s) {
    uint groups = a.groups > 1u ? a.groups : 0u;
    uint size = a.experts / a.groups;
    uint groups_at = kRanksAt + a.experts;
    ROLLED for (uint group = thread_index(); group < groups; group += kThreads) {
        uint first = STRUCK_OUT;
        uint second = STRUCK_OUT;
        ROLLED for (uint i = 0u; i < size; ++i) {
            uint rank = WORD(s, kRanksAt + group * size + i);
            second = most(second, least(first, rank));
            first = most(first, rank);
        }
        bool by_two = size > 1u && a.groups_by_max == 0u;
        WORD(s, groups_at + group) = by_two ? to_rank(from_rank(first) + from_rank(second)) : first;
    }
    sync_group();
    ROLLED for (uint group = thread_index(); group < groups; group += kThreads) {
        if (count_better(s, groups_at, groups, group, a.groups_used) < a.groups_used) continue;
        ROLLED for (uint i = 0u; i < size; ++i) WORD(s, kRanksAt + group * size + i) = STRUCK_OUT;
    }
    sync_group();
}

FUNCTION void run(Params a, Shared s) {
    uint token = group_index();
    uint thread = thread_index();
    if (token >= a.tokens) return;
    if (thread == 0u) WORD(s, kHasNanAt) = 0u;

    uint normalized = a.scoring == kSoftmax ? a.experts : 0u;
    uint top = MINUS_INFINITY + 1u;
    ROLLED for (uint expert = thread; expert < normalized; expert += kThreads) top = most(top, logit_rank(a, expert));
    float2 softmax = make_float2(from_rank(reduce(s, top, false)), 1.0f);
    float sum = 0.0f;
    ROLLED for (uint expert = thread; expert < normalized; expert += kThreads) sum += score(a, expert, softmax);
    softmax.y = as_float(reduce(s, as_uint(sum), true));

    ROLLED for (uint expert = thread; expert < a.experts; expert += kThreads) {
        float bias = 0.0f;
        if (given(a.selection_bias)) bias = load_float(a.selection_bias, 0u, 0u, expert);
        bool by_logit = !given(a.selection_bias) && a.groups == 1u;
        float unbiased = a.ranks_by_logit != 0u ? logit(a, expert) : score(a, expert, softmax);
        WORD(s, kRanksAt + expert) = by_logit ? logit_rank(a, expert) : to_rank(unbiased + bias);
        if (!is_number(logit(a, expert))) raise_atomically(s, kHasNanAt, 1u);
    }
    sync_group();
    keep_best_groups(a, s);
    ROLLED for (uint expert = thread; expert < a.experts; expert += kThreads) {
        uint slot = count_better(s, kRanksAt, a.experts, expert, a.top_k);
        if (slot >= a.top_k) continue;
        WORD(s, kChosenAt + slot) = expert;
        WORD(s, kScoresAt + slot) = as_uint(score(a, expert, softmax));
    }
    sync_group();

    ROLLED for (uint slot = thread; slot < a.top_k; slot += kThreads) {
        float total = 0.0f;
        ROLLED for (uint i = 0u; a.renormalize != 0u && i < a.top_k; ++i) total += as_float(WORD(s, kScoresAt + i));
        uint expert = WORD(s, kChosenAt + slot);
        float weight = as_float(WORD(s, kScoresAt + slot)) / (total > 0.0f ? total : 1.0f) * a.scale;
        if (given(a.expert_scale)) weight *= load_float(a.expert_scale, 0u, 0u, expert);
        store32(word_at(a.ids, token, a.ids_stride, slot), looked_up(a, expert));
        bool has_nan = WORD(s, kHasNanAt) != 0u;
        store32(word_at(a.weights, token, a.weights_stride, slot), has_nan ? kNanBits : as_uint(weight));
    }
    end_group();
}
