#pragma once

#include "conformance/harness.hpp"

namespace moeblas::test {

// Experts on the device, with a plan for moeblas_moe.
class PackedExperts {
public:
    // `desc` gives what the experts do not: top_k, max_tokens, weight_on_input and precision.
    PackedExperts(const Experts& experts, const moeblas_moe_desc& desc, bool borrow = false,
                  const Placement& biases = {})
        : plan_(device(), completed(desc, experts)),
          gate_(experts.gate ? Weights(device(), experts.gate->get(), {.borrow = borrow}) : Weights()),
          up_(device(), experts.up.get(), {.borrow = borrow}),
          down_(device(), experts.down.get(), {.borrow = borrow}),
          gate_bias_(experts.gate_bias, experts.up.rows, biases),
          up_bias_(experts.up_bias, experts.up.rows),
          down_bias_(experts.down_bias, experts.down.rows, biases) {}

    const MoePlan& plan() const { return plan_; }
    moeblas_moe_args args(int64_t tokens) const {
        return {0, tokens, gate_.get(), up_.get(), down_.get(), gate_bias_.view(), up_bias_.view(), down_bias_.view()};
    }

private:
    static moeblas_moe_desc completed(moeblas_moe_desc desc, const Experts& experts) {
        desc.experts = static_cast<int32_t>(experts.up.experts);
        desc.hidden = experts.up.columns;
        desc.width = experts.up.rows;
        desc.gate_type = experts.gate ? experts.gate->type : 0;
        desc.up_type = experts.up.type;
        desc.down_type = experts.down.type;
        desc.ungated = !experts.gate;
        desc.activation = experts.activation;
        desc.limit = experts.limit;
        desc.alpha = experts.alpha;
        return desc;
    }

    MoePlan plan_;
    Weights gate_, up_, down_;
    Matrix gate_bias_, up_bias_, down_bias_;
};

}  // namespace moeblas::test
