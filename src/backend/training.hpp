// The activation function as a step of its own, and its gradient, as moeblas/training.h has them.
#pragma once

#include "backend/operands.hpp"

namespace moeblas::impl {

struct ActivationRows {
    int32_t pairs, width;
    bool gated;
    Activation activation;
};

struct ActivationCall : ActivationRows {
    View products;
    View ids;  // optional, with `experts`
    int32_t experts;
    View y;
};

struct ActivationBackwardCall : ActivationRows {
    View products, grad_y, factors, grad_products, dots;
};

// Hot calls, for at least one pair.
class TrainingKernels {
public:
    virtual ~TrainingKernels() = default;
    virtual void run(const ActivationCall& call, void* stream) const = 0;
    virtual void run(const ActivationBackwardCall& call, void* stream) const = 0;
};

}  // namespace moeblas::impl
