// What all plans have in common. An operation is a struct that checks a desc once, and each call's args against it. It
// has either a `problem` for the back end to plan, or a `compose` that makes a plan out of the back end's parts.
#pragma once

#include "api/checks.hpp"
#include "api/guard.hpp"
#include "api/handles.hpp"

struct moeblas_plan {
    virtual ~moeblas_plan() = default;
    virtual int64_t workspace_bytes(int64_t tokens) const = 0;

    moeblas::impl::DeviceRef device;
    const char* operation = nullptr;
    int64_t max_tokens = 0;
    std::string kernels;
};

namespace moeblas::impl {

// An optional operand, as the caller named it.
struct Named {
    moeblas_view view{};
    const char* name = "";
};

// The weights that a plan was made for. Without a format, it takes none.
struct WeightsSlot {
    const Format* format = nullptr;
    Shape shape{};

    WeightsSlot() = default;
    WeightsSlot(moeblas_type type, const Shape& expected, const char* name)
        : format(&checked_format(type, expected.columns, name)), shape(expected) {}

    std::optional<Layout> layout() const { return format != nullptr ? std::optional(format->layout) : std::nullopt; }

    Projection fill(const OpenDevice& device, const moeblas_weights* weights, const char* name, const Named& bias,
                    const Named& scales = {}) const {
        if (format == nullptr) {
            require(weights == nullptr && bias.view.data == nullptr, "{} and {} must be left out: the plan has none",
                    name, bias.name);
            require(scales.view.data == nullptr, "{} must be left out: the plan has no {}", scales.name, name);
            return {};
        }
        const moeblas_weights& given = deref(weights, name);
        require(given.device.get() == &device,
                "{} must be packed by the plan's own moeblas_device, {} ({}), but was packed by another, {} ({})", name,
                device.info.name, device.info.kernels, given.device->info.name, given.device->info.kernels);
        require(given.format == format && given.shape.experts == shape.experts && given.shape.rows == shape.rows &&
                    given.shape.columns == shape.columns,
                "{} must be {} [{}][{}][{}] as planned, but is {} [{}][{}][{}]", name, format->name, shape.experts,
                shape.rows, shape.columns, given.format->name, given.shape.experts, given.shape.rows,
                given.shape.columns);
        return {given.packed.get(),
                device.memory.optional_view(bias.view, Holds::kF32, shape.experts, shape.rows, bias.name),
                device.memory.optional_view(scales.view, Holds::kF32, 1, shape.experts, scales.name)};
    }

    View order(AddressSpace memory, const moeblas_view& view, bool reordered, const char* name) const {
        if (reordered && format != nullptr) return memory.view(view, Holds::kI32, shape.experts, shape.columns, name);
        require(view.data == nullptr, "{} must be left out: the plan {}", name,
                reordered ? "has no gate" : "is not reordered");
        return {};
    }
};

template <class Operation>
struct PlanOf final : moeblas_plan {
    // A sort has tables to write even then.
    static constexpr bool kRunsWithoutTokens = requires { Operation::kWritesTables; };

    explicit PlanOf(const Operation& from) : checked(from) {}
    int64_t workspace_bytes(int64_t tokens) const override {
        return tokens > 0 || kRunsWithoutTokens ? backend->workspace_bytes(tokens) : 0;
    }

    Operation checked;
    std::unique_ptr<Plan<typename Operation::Call>> backend;
};

template <class Operation, class Desc>
moeblas_status make_plan(const char* function, const moeblas_device* device, const Desc* from, moeblas_plan** result) {
    return guard(function, [&] {
        deref(result, "plan") = nullptr;
        const Desc desc = read_struct(from, "desc");
        auto plan = std::make_unique<PlanOf<Operation>>(Operation(desc));
        plan->device = checked_device(device);
        plan->operation = Operation::kName;
        plan->max_tokens = checked_max_tokens(desc.max_tokens, plan->checked.top_k);
        Device& backend = *plan->device->backend;
        if constexpr (requires { plan->checked.compose(backend); }) {
            plan->backend = plan->checked.compose(backend);
        } else {
            plan->backend = backend.plan(plan->checked.problem);
        }
        plan->kernels = plan->backend->kernels();
        *result = plan.release();
    });
}

template <class Operation>
const PlanOf<Operation>* checked_plan(const moeblas_plan* any) {
    const auto* plan = dynamic_cast<const PlanOf<Operation>*>(&deref(any, "plan"));
    require(plan != nullptr, "plan must come from moeblas_plan_{}, but comes from moeblas_plan_{}", Operation::kName,
            any->operation);
    return plan;
}

template <class Operation, class Args>
moeblas_status run_plan(const char* function, const moeblas_plan* any, const Args* from,
                        const moeblas_buffer& workspace, moeblas_stream stream) {
    return guard(function, [&] {
        const auto* plan = checked_plan<Operation>(any);
        const Args args = read_struct(from, "args");
        check_tokens(args.tokens, plan->max_tokens);
        const auto call = plan->checked.call(*plan->device, args);
        const Address aligned =
            plan->device->memory.workspace(workspace, plan->workspace_bytes(args.tokens), args.tokens);
        CheckedStream checked(*plan->device, stream);
        if (args.tokens > 0 || PlanOf<Operation>::kRunsWithoutTokens) plan->backend->run(call, aligned, checked.get());
    });
}

}  // namespace moeblas::impl
