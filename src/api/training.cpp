// The hot calls of moeblas/training.h.
#include "backend/training.hpp"

#include "api/checks.hpp"
#include "api/guard.hpp"
#include "api/handles.hpp"
#include "backend/interop.hpp"
#include "moeblas/training.h"

using namespace moeblas::impl;

namespace {

// What both calls have in common.
struct ActivationStep {
    ActivationStep(const moeblas_device* on, const moeblas_activation_desc* from) : device(*checked_device(on)) {
        const moeblas_activation_desc desc = read_struct(from, "desc");
        check_range(desc.pairs, 0, INT32_MAX, "pairs");
        check_range(desc.width, 1, kMaxWidth, "width");
        rows = {static_cast<int32_t>(desc.pairs), static_cast<int32_t>(desc.width), desc.gated != 0,
                checked_activation(desc.activation, desc.limit, desc.alpha)};
        parts = rows.gated ? 2 : 1;
        kernels = interop_of(device).training();
        if (kernels == nullptr) fail(MOEBLAS_UNSUPPORTED, "{} has no training kernels", device.info.name);
    }

    Operand view(const moeblas_view& given, Holds holds, int64_t columns, const char* name) const {
        return device.memory.view(given, holds, rows.pairs, columns, name);
    }

    const OpenDevice& device;
    ActivationRows rows{};
    int64_t parts;
    const TrainingKernels* kernels;
};

}  // namespace

moeblas_status moeblas_activate(moeblas_device* device, const moeblas_activation_desc* desc,
                                const moeblas_activate_args* args, moeblas_stream stream) {
    return guard(__func__, [&] {
        const ActivationStep step(device, desc);
        const moeblas_activate_args given = read_struct(args, "args");
        const Operand products = step.view(given.products, Holds::kAnyFloat, step.parts * step.rows.width, "products");
        const Operand ids = step.device.memory.optional_view(given.ids, Holds::kI32, step.rows.pairs, 1, "ids");
        const Operand y = step.view(given.y, Holds::kAnyFloat, step.rows.width, "y");
        if (ids) check_range(given.experts, 1, MOEBLAS_MAX_EXPERTS, "experts");
        check_apart(y, {products, ids});
        check_apart(products, {ids});
        if (step.rows.pairs == 0) return;
        step.kernels->run(ActivationCall{step.rows, products, ids, static_cast<int32_t>(given.experts), y}, stream);
    });
}

moeblas_status moeblas_activate_backward(moeblas_device* device, const moeblas_activation_desc* desc,
                                         const moeblas_activate_backward_args* args, moeblas_stream stream) {
    return guard(__func__, [&] {
        const ActivationStep step(device, desc);
        const moeblas_activate_backward_args given = read_struct(args, "args");
        const int64_t columns = step.parts * step.rows.width;
        const Operand products = step.view(given.products, Holds::kAnyFloat, columns, "products");
        const Operand grad_y = step.view(given.grad_y, Holds::kAnyFloat, step.rows.width, "grad_y");
        const Operand factors = step.view(given.factors, Holds::kF32, step.parts, "factors");
        const Operand grads = step.view(given.grad_products, Holds::kAnyFloat, columns, "grad_products");
        const Operand dots = step.view(given.dots, Holds::kF32, 1, "dots");
        check_apart_or_same(grads, {products});
        check_apart(grads, {grad_y, factors, dots});
        check_apart(dots, {products, grad_y, factors});
        if (step.rows.pairs == 0) return;
        step.kernels->run(ActivationBackwardCall{step.rows, products, grad_y, factors, grads, dots}, stream);
    });
}
