#include "cpu/moe/routing.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "base/sizes.hpp"
#include "base/small_floats.hpp"
#include "moeblas/ops.h"

namespace moeblas::impl::cpu {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

float without_nan(float value) { return std::isnan(value) ? kLowest : value; }

float read(const View& view, int64_t row, int32_t column) {
    if (view.element == Element::kF32) return view.row<const float>(row)[column];
    const uint16_t bits = view.row<const uint16_t>(row)[column];
    return view.element == Element::kF16 ? f16_to_float(bits) : bf16_to_float(bits);
}

// Keeps the indices with the largest keys, best first. Offered in rising order, ties go to the lowest.
class Best {
public:
    Best(const float* keys, int32_t* indices, int32_t room) : keys_(keys), indices_(indices), room_(room) {}

    void offer(int32_t index) {
        if (size_ == room_ && keys_[index] <= keys_[indices_[size_ - 1]]) return;
        size_ = std::min(size_ + 1, room_);
        int32_t place = size_ - 1;
        for (; place > 0 && keys_[indices_[place - 1]] < keys_[index]; --place) indices_[place] = indices_[place - 1];
        indices_[place] = index;
    }
    int32_t size() const { return size_; }

private:
    const float* keys_;
    int32_t* indices_;
    int32_t room_, size_ = 0;
};

class TokenRouter {
public:
    TokenRouter(const Router& router, const RouteCall& call) : router_(router), call_(call) {}

    void run(int64_t token) {
        bool has_nan = false;
        const bool unknown = call_.lookup.is_unknown(token);
        for (int32_t e = 0; e < router_.experts; ++e) {
            const float logit = unknown ? NAN : read(call_.logits, token, call_.lookup.expert(token, e));
            has_nan |= std::isnan(logit);
            keys_[e] = without_nan(logit);
        }
        score();
        if (call_.selection_bias || router_.groups > 1) {
            for (int32_t e = 0; e < router_.experts; ++e) {
                const float unbiased = router_.ranks_by_logit ? keys_[e] : scores_[e];
                keys_[e] = without_nan(unbiased + (call_.selection_bias ? read(call_.selection_bias, 0, e) : 0));
            }
        }
        auto* ids = call_.ids.row<int32_t>(token);
        const int32_t chosen = choose(ids);

        double sum = 0;
        for (int32_t slot = 0; slot < chosen; ++slot) sum += scores_[ids[slot]];
        const double divisor = has_nan ? NAN : router_.renormalize && sum != 0 ? sum : 1;
        auto* weights = call_.weights.row<float>(token);
        for (int32_t slot = 0; slot < chosen; ++slot) {
            const float expert_scale = call_.expert_scale ? read(call_.expert_scale, 0, ids[slot]) : 1;
            weights[slot] = static_cast<float>(scores_[ids[slot]] / divisor) * router_.scale * expert_scale;
            ids[slot] = call_.lookup.expert(token, ids[slot]);
        }
        std::fill(ids + chosen, ids + router_.top_k, -1);
        std::fill(weights + chosen, weights + router_.top_k, 0.0F);
    }

private:
    void score() {
        const float* logits = keys_.data();
        const float* end = logits + router_.experts;
        if (router_.scoring == Router::kSigmoid) {
            std::transform(logits, end, scores_.data(), [](float x) { return 1 / (1 + std::exp(-x)); });
        } else if (router_.scoring == Router::kSqrtSoftplus) {
            std::transform(logits, end, scores_.data(),
                           [](float x) { return std::sqrt(std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)))); });
        } else {
            const float peak = *std::max_element(logits, end);
            double sum = 0;
            for (int32_t e = 0; e < router_.experts; ++e) {
                // Infinity less infinity must not be computed.
                scores_[e] = logits[e] == kLowest ? 0 : logits[e] == peak ? 1 : std::exp(logits[e] - peak);
                sum += scores_[e];
            }
            const auto divisor = static_cast<float>(std::max(sum, 1.0));
            for (int32_t e = 0; e < router_.experts; ++e) scores_[e] /= divisor;
        }
    }

    int32_t choose(int32_t* ids) {
        const int32_t run = router_.experts / router_.groups;
        Best groups(group_keys_.data(), groups_.data(), router_.groups_used);
        for (int32_t group = 0; group < router_.groups; ++group) {
            group_keys_[group] = router_.groups > 1 ? group_rank(group * run, run) : 0;
            groups.offer(group);
        }
        std::sort(groups_.data(), groups_.data() + groups.size());

        Best experts(keys_.data(), ids, router_.top_k);
        for (int32_t i = 0; i < groups.size(); ++i) {
            for (int32_t e = groups_[i] * run; e < (groups_[i] + 1) * run; ++e) experts.offer(e);
        }
        return experts.size();
    }

    float group_rank(int32_t first, int32_t count) const {
        std::array<int32_t, 2> two{};
        Best best(keys_.data(), two.data(), 2);
        for (int32_t e = first; e < first + count; ++e) best.offer(e);
        return without_nan(keys_[two[0]] + (count > 1 && !router_.groups_by_max ? keys_[two[1]] : 0));
    }

    const Router& router_;
    const RouteCall& call_;
    std::array<float, MOEBLAS_MAX_EXPERTS> keys_, scores_, group_keys_;
    std::array<int32_t, MOEBLAS_MAX_EXPERTS> groups_;
};

}  // namespace

void route(const Router& router, const RouteCall& call, const Team& team) {
    constexpr int64_t kLogitsPerTask = 2048;
    team.for_each(call.tokens, ceil_div(kLogitsPerTask, router.experts),
                  [&](int64_t token) { TokenRouter(router, call).run(token); });
}

void sort_pairs(const ExpertIds& ids, int64_t tokens, const SortProblem& problem, int32_t* offsets,
                int32_t* positions) {
    const auto for_each_pair = [&](auto visit) {
        for (int64_t token = 0; token < tokens; ++token) {
            for (int32_t slot = 0; slot < problem.top_k; ++slot) {
                const int32_t expert = ids.expert(token, slot, problem.experts);
                if (expert >= 0) visit(expert, static_cast<int32_t>(token * problem.top_k + slot));
            }
        }
    };
    // offsets[e + 1] is first expert e's count, then its start, and at last its end.
    std::fill_n(offsets, problem.experts + 1, 0);
    for_each_pair([&](int32_t expert, int32_t /*position*/) { ++offsets[expert + 1]; });
    for (int32_t expert = 0, start = 0; expert < problem.experts; ++expert) {
        start += std::exchange(offsets[expert + 1], start);
    }
    for_each_pair([&](int32_t expert, int32_t position) { positions[offsets[expert + 1]++] = position; });
}

}  // namespace moeblas::impl::cpu
