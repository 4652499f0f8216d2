#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/reference.hpp"

namespace moeblas::impl::reference {
namespace {

double or_lowest(double value) { return std::isnan(value) ? -kInfinity : value; }

std::vector<double> score(moeblas_scoring scoring, std::vector<double> values) {
    const bool softmax = scoring == MOEBLAS_SOFTMAX || scoring == MOEBLAS_SOFTMAX_GROUP_MAX;
    const double best = *std::ranges::max_element(values);
    for (double& value : values) {
        if (value == -kInfinity) {
            value = 0;
        } else if (softmax) {
            value = value == best ? 1 : std::exp(value - best);
        } else if (scoring == MOEBLAS_SIGMOID || scoring == MOEBLAS_SIGMOID_LOGIT_BIAS) {
            value = 1 / (1 + std::exp(-value));
        } else {
            value = std::sqrt(std::max(value, 0.0) + std::log1p(std::exp(-std::abs(value))));
        }
    }
    const double sum = std::accumulate(values.begin(), values.end(), 0.0);
    if (softmax && sum > 0) {
        for (double& value : values) value /= sum;
    }
    return values;
}

std::vector<int32_t> first_integers(int32_t count) {
    std::vector<int32_t> integers(static_cast<size_t>(count));
    std::iota(integers.begin(), integers.end(), 0);
    return integers;
}

// Keeps the `count` best candidates, best first, and returns their lead over the rest.
double keep_best(std::vector<int32_t>& candidates, const std::vector<double>& ranks, int32_t count) {
    std::ranges::sort(candidates,
                      [&](int32_t a, int32_t b) { return ranks[a] != ranks[b] ? ranks[a] > ranks[b] : a < b; });
    if (std::ssize(candidates) == count) return kInfinity;
    const double last = ranks[candidates[count - 1]];
    const double next = ranks[candidates[count]];
    candidates.resize(static_cast<size_t>(count));
    return last == next ? 0 : last - next;
}

// Keeps the experts of the best groups, and returns those groups' lead.
double keep_best_groups(std::vector<int32_t>& experts, const std::vector<double>& ranks,
                        const moeblas_route_desc& desc) {
    const int64_t size = std::ssize(ranks) / desc.groups;
    std::vector<double> group_ranks;
    for (auto first = ranks.begin(); first != ranks.end(); first += size) {
        std::vector<double> members(first, first + size);
        std::ranges::sort(members, std::greater());
        group_ranks.push_back(desc.scoring == MOEBLAS_SOFTMAX_GROUP_MAX ? members[0]
                                                                        : or_lowest(members[0] + members[1]));
    }
    std::vector<int32_t> kept = first_integers(desc.groups);
    const double lead = keep_best(kept, group_ranks, desc.groups_used);
    std::erase_if(experts, [&](int32_t expert) { return std::ranges::count(kept, expert / size) == 0; });
    return lead;
}

}  // namespace

Routing route(const moeblas_route_desc& desc, std::span<const double> logits, const float* selection_bias,
              const float* expert_scale) {
    const bool grouped = desc.groups > 1 && desc.groups_used != 0 && desc.groups_used != desc.groups;
    Routing routing;
    for (auto row = logits.begin(); row != logits.end(); row += desc.experts) {
        std::vector<double> ranks(row, row + desc.experts);
        const bool has_nan = std::ranges::any_of(ranks, [](double logit) { return std::isnan(logit); });
        std::ranges::transform(ranks, ranks.begin(), or_lowest);
        const std::vector<double> scores = score(desc.scoring, ranks);
        for (int32_t e = 0; (grouped || selection_bias != nullptr) && e < desc.experts; ++e) {
            const double unbiased = desc.scoring == MOEBLAS_SIGMOID_LOGIT_BIAS ? ranks[e] : scores[e];
            ranks[e] = or_lowest(unbiased + (selection_bias != nullptr ? selection_bias[e] : 0.0));
        }

        std::vector<int32_t> chosen = first_integers(desc.experts);
        const double group_lead = grouped ? keep_best_groups(chosen, ranks, desc) : kInfinity;
        routing.margins.push_back(std::min(group_lead, keep_best(chosen, ranks, desc.top_k)));

        double sum = 0;
        for (const int32_t e : chosen) sum += scores[e];
        for (const int32_t e : chosen) {
            double weight = desc.renormalize != 0 && sum != 0 ? scores[e] / sum : scores[e];
            if (desc.scale != 0) weight *= desc.scale;
            if (expert_scale != nullptr) weight *= expert_scale[e];
            routing.ids.push_back(e);
            routing.weights.push_back(has_nan ? NAN : weight);
        }
    }
    return routing;
}

}  // namespace moeblas::impl::reference
