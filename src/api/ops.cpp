// The plans and hot calls of moeblas/ops.h.
#include <limits>

#include "api/plans.hpp"
#include "backend/gemms.hpp"

namespace moeblas::impl {
namespace {

using enum Holds;

ExpertIds mapped_ids(AddressSpace memory, const View& ids, const moeblas_view& map, int64_t map_size) {
    if (map.data == nullptr) {
        require(map_size == 0, "expert_map_size must be 0 without an expert_map, but is {}", map_size);
        return {ids};
    }
    check_range(map_size, 1, std::numeric_limits<int32_t>::max(), "expert_map_size");
    return {ids, memory.view(map, kI32, 1, map_size, "expert_map"), map_size};
}

// Which way a product goes through its weights.
struct Direction {
    Direction(int64_t flag, int64_t rows, int64_t columns)
        : transposed(flag != 0), inputs(transposed ? rows : columns), outputs(transposed ? columns : rows) {}

    template <class Problem>
    auto plan(Device& backend, const Problem& problem) const {
        auto plan = transposed ? backend.plan_transposed(problem) : backend.plan(problem);
        if (plan == nullptr) fail(MOEBLAS_UNSUPPORTED, "{} has no transposed product", backend.info().name);
        return plan;
    }

    void check_bias(const moeblas_view& bias) const {
        require(!transposed || bias.data == nullptr, "bias must be left out: the plan is transposed");
    }

    bool transposed;
    int64_t inputs, outputs;  // the columns of x and of y
};

struct GemmOperation {
    using Call = GemmCall;
    static constexpr const char* kName = "gemm";
    int32_t top_k = 1;
    WeightsSlot weights;
    Direction direction;
    GemmProblem problem;

    explicit GemmOperation(const moeblas_gemm_desc& desc) : direction(desc.transposed, desc.rows, desc.columns) {
        check_range(desc.rows, 1, kMaxWidth, "rows");
        check_range(desc.columns, 1, kMaxWidth, "columns");
        weights = {desc.type, {1, desc.rows, desc.columns}, "type"};
        problem = {weights.format->layout, desc.rows, desc.columns, checked_precision(desc.precision)};
    }

    auto compose(Device& backend) const { return direction.plan(backend, problem); }

    Call call(const OpenDevice& device, const moeblas_gemm_args& args) const {
        direction.check_bias(args.bias);
        const Operand x = device.memory.view(args.x, kAnyFloat, args.tokens, direction.inputs, "x");
        const Operand y = device.memory.view(args.y, kAnyFloat, args.tokens, direction.outputs, "y");
        check_apart(y, {x});
        return {args.tokens,
                weights.fill(device, args.weights, "weights", {args.bias, "bias"}),
                x,
                y,
                args.alpha != nullptr ? *args.alpha : 1,
                args.beta};
    }
};

void run_gemms(int64_t count, const moeblas_plan* const* plans, const moeblas_gemm_args* const* all_args,
               const moeblas_buffer& workspace, moeblas_stream stream) {
    check_range(count, 1, MOEBLAS_MAX_GEMMS, "count");
    const auto& leader = *checked_plan<GemmOperation>(deref(plans, "plans"));
    const moeblas_gemm_args first = read_struct(deref(all_args, "args"), "args");
    const OpenDevice& device = *leader.device;
    std::array<PlannedGemm, MOEBLAS_MAX_GEMMS> gemms{};
    std::array<Operand, MOEBLAS_MAX_GEMMS> outputs{};
    int64_t bytes = 0;
    for (int64_t index = 0; index < count; ++index) {
        const auto& plan = *checked_plan<GemmOperation>(plans[index]);
        const moeblas_gemm_args args = read_struct(all_args[index], "args");
        require(plan.device == leader.device, "plans must all be of one moeblas_device");
        check_tokens(args.tokens, plan.max_tokens);
        const GemmCall& call = (gemms.at(index) = {plan.backend.get(), plan.checked.call(device, args)}).call;
        const View& x = gemms[0].call.x;
        require(args.tokens == first.tokens && plan.checked.direction.inputs == leader.checked.direction.inputs &&
                    call.x.address.base == x.address.base && call.x.address.offset == x.address.offset &&
                    call.x.stride == x.stride && call.x.element == x.element,
                "args[{}] must have the same tokens and x as args[0]", index);
        outputs.at(index) = device.memory.view(args.y, kAnyFloat, args.tokens, plan.checked.direction.outputs, "y");
        for (const Operand& other : std::span(outputs).first(index)) check_apart(outputs.at(index), {other});
        outputs.at(index).name = "another GEMM's y";
        bytes = std::max(bytes, plan.workspace_bytes(args.tokens));
    }
    const Address aligned = device.memory.workspace(workspace, bytes, first.tokens);
    CheckedStream checked(device, stream);
    if (first.tokens == 0) return;
    const std::span all = std::span(gemms).first(count);
    const auto* joint = dynamic_cast<const JointGemms*>(all[0].plan);
    if (joint != nullptr && joint->run_together(all, aligned, checked.get())) return;
    for (const PlannedGemm& gemm : all) gemm.plan->run(gemm.call, aligned, checked.get());
}

struct RouteOperation {
    using Call = RouteCall;
    static constexpr const char* kName = "route";
    int32_t top_k;
    Router problem;

    explicit RouteOperation(const moeblas_route_desc& desc) : top_k(desc.top_k), problem(checked_router(desc)) {}

    Call call(const OpenDevice& device, const moeblas_route_args& args) const {
        const Operand logits = device.memory.view(args.logits, kAnyFloat, args.tokens, problem.experts, "logits");
        const Operand ids = device.memory.view(args.ids, kI32, args.tokens, top_k, "ids");
        const Operand weights = device.memory.view(args.weights, kF32, args.tokens, top_k, "weights");
        check_apart(ids, {logits, weights});
        check_apart(weights, {logits});
        return {args.tokens,
                logits,
                device.memory.optional_view(args.selection_bias, kF32, 1, problem.experts, "selection_bias"),
                device.memory.optional_view(args.expert_scale, kF32, 1, problem.experts, "expert_scale"),
                ids,
                weights};
    }
};

struct SortOperation {
    using Call = SortCall;
    static constexpr const char* kName = "sort";
    static constexpr bool kWritesTables = true;
    int32_t top_k;
    SortProblem problem;

    explicit SortOperation(const moeblas_sort_desc& desc) : top_k(desc.top_k), problem{desc.experts, desc.top_k} {
        check_pairs(desc.experts, desc.top_k);
    }

    Call call(const OpenDevice& device, const moeblas_sort_args& args) const {
        const Operand ids = device.memory.view(args.ids, kI32, args.tokens, top_k, "ids");
        const Operand offsets = device.memory.view(args.offsets, kI32, 1, problem.experts + 1, "offsets");
        const Operand positions = device.memory.view(args.positions, kI32, 1, args.tokens * top_k, "positions");
        check_apart(offsets, {ids, positions});
        check_apart(positions, {ids});
        return {args.tokens, mapped_ids(device.memory, ids, args.expert_map, args.expert_map_size), offsets, positions};
    }
};

struct MoeGemmOperation {
    using Call = MoeGemmCall;
    static constexpr const char* kName = "moe_gemm";
    int32_t top_k;
    WeightsSlot weights, gate;
    Direction direction;
    MoeGemmProblem problem;

    explicit MoeGemmOperation(const moeblas_moe_gemm_desc& desc)
        : top_k(desc.top_k), direction(desc.transposed, desc.rows, desc.columns) {
        require(!direction.transposed || desc.activation == MOEBLAS_IDENTITY,
                "activation must be 0: the plan is transposed");
        require(desc.bf16_rows == 0 || desc.precision != MOEBLAS_PRECISION_F32, "bf16_rows must be 0 in f32 precision");
        check_pairs(desc.experts, desc.top_k);
        check_range(desc.rows, 1, kMaxWidth, "rows");
        check_range(desc.columns, 1, kMaxWidth, "columns");
        weights = {desc.type, {desc.experts, desc.rows, desc.columns}, "type"};
        if (desc.gated != 0) gate = {desc.gate_type, weights.shape, "gate_type"};
        problem = {.experts = desc.experts,
                   .top_k = top_k,
                   .n = desc.rows,
                   .k = desc.columns,
                   .layout = weights.format->layout,
                   .gate = gate.layout(),
                   .activation = checked_activation(desc.activation, desc.limit, desc.alpha),
                   .input_per_pair = desc.input_per_pair != 0,
                   .combine = desc.combine != 0,
                   .precision = checked_precision(desc.precision),
                   .bf16_rows = desc.bf16_rows != 0};
    }

    auto compose(Device& backend) const { return direction.plan(backend, problem); }

    Call call(const OpenDevice& device, const moeblas_moe_gemm_args& args) const {
        direction.check_bias(args.bias);
        const int64_t tokens = args.tokens;
        const int64_t pairs = tokens * top_k;
        require(problem.combine || (args.routing_weights.data == nullptr && args.addend.data == nullptr),
                "routing_weights and addend must be left out: the plan does not combine");
        const Operand offsets =
            device.memory.view(args.offsets, kI32, tokens > 0 ? 1 : 0, problem.experts + 1, "offsets");
        const Operand positions = device.memory.view(args.positions, kI32, 1, pairs, "positions");
        const bool two_inputs = direction.transposed && problem.gate;
        require(!two_inputs ||
                    (args.gate_bias.data == nullptr && args.scales.data == nullptr && args.gate_scales.data == nullptr),
                "gate_bias and the scales must be left out: the plan is transposed and gated");
        const Operand x = device.memory.view(args.x, kAnyFloat, problem.input_per_pair ? pairs : tokens,
                                             (two_inputs ? 2 : 1) * direction.inputs, "x");
        require(!problem.bf16_rows || tokens == 0 ||
                    (x.element == Element::kBf16 && x.start % 16 == 0 && x.stride % 8 == 0 && x.stride < (1 << 29)),
                "x must be bf16, with rows at multiples of 16 bytes and less than 1 GiB apart: the plan has bf16_rows");
        const Operand routing_weights =
            device.memory.optional_view(args.routing_weights, kF32, tokens, top_k, "routing_weights");
        const Operand addend = device.memory.optional_view(args.addend, kAnyFloat, tokens, direction.outputs, "addend");
        const Operand y =
            device.memory.view(args.y, kAnyFloat, problem.combine ? tokens : pairs, direction.outputs, "y");
        check_apart(y, {offsets, positions, x, routing_weights});
        check_apart_or_same(y, {addend});
        return {
            .tokens = tokens,
            .projection = weights.fill(device, args.weights, "weights", {args.bias, "bias"}, {args.scales, "scales"}),
            .gate =
                gate.fill(device, args.gate, "gate", {args.gate_bias, "gate_bias"}, {args.gate_scales, "gate_scales"}),
            .offsets = offsets,
            .positions = positions,
            .x = x,
            .routing_weights = routing_weights,
            .addend = addend,
            .y = y};
    }
};

struct MoeOperation {
    using Call = MoeCall;
    static constexpr const char* kName = "moe";
    int32_t top_k;
    WeightsSlot gate, up, down;
    MoeProblem problem;

    explicit MoeOperation(const moeblas_moe_desc& desc) : top_k(desc.top_k) {
        check_pairs(desc.experts, desc.top_k);
        check_range(desc.hidden, 1, kMaxWidth, "hidden");
        check_range(desc.width, 1, kMaxWidth, "width");
        up = {desc.up_type, {desc.experts, desc.width, desc.hidden}, "up_type"};
        down = {desc.down_type, {desc.experts, desc.hidden, desc.width}, "down_type"};
        if (desc.ungated == 0) gate = {desc.gate_type, up.shape, "gate_type"};
        problem = {.experts = desc.experts,
                   .top_k = top_k,
                   .hidden = desc.hidden,
                   .width = desc.width,
                   .gate = gate.layout(),
                   .up = up.format->layout,
                   .down = down.format->layout,
                   .activation = checked_activation(desc.activation, desc.limit, desc.alpha),
                   .weight_on_input = desc.weight_on_input != 0,
                   .precision = checked_precision(desc.precision),
                   .reordered = desc.reordered != 0};
    }

    Call call(const OpenDevice& device, const moeblas_moe_args& args) const {
        const bool dense = problem.experts == 1 && top_k == 1;
        const TokenViews views = checked_token_views(device.memory, args, problem.hidden, top_k, !dense);
        Call call{.tokens = args.tokens,
                  .gate = gate.fill(device, args.gate, "gate", {args.gate_bias, "gate_bias"},
                                    {args.gate_scales, "gate_scales"}),
                  .up = up.fill(device, args.up, "up", {args.up_bias, "up_bias"}, {args.up_scales, "up_scales"}),
                  .down = down.fill(device, args.down, "down", {args.down_bias, "down_bias"},
                                    {args.down_scales, "down_scales"}),
                  .ids = mapped_ids(device.memory, views.ids, args.expert_map, args.expert_map_size),
                  .x = views.x,
                  .routing_weights = views.routing_weights,
                  .addend = views.addend,
                  .y = views.y};
        call.gate.order = gate.order(device.memory, args.gate_order, problem.reordered, "gate_order");
        call.up.order = up.order(device.memory, args.up_order, problem.reordered, "up_order");
        return call;
    }
};

}  // namespace
}  // namespace moeblas::impl

using namespace moeblas::impl;

void moeblas_plan_destroy(moeblas_plan* plan) { delete plan; }

moeblas_status moeblas_plan_workspace(const moeblas_plan* plan, int64_t tokens, int64_t* bytes) {
    return guard(__func__, [&] {
        check_tokens(tokens, deref(plan, "plan").max_tokens);
        deref(bytes, "bytes") = with_slack(plan->workspace_bytes(tokens));
    });
}

const char* moeblas_plan_kernels(const moeblas_plan* plan) { return plan != nullptr ? plan->kernels.c_str() : ""; }

moeblas_status moeblas_plan_gemm(moeblas_device* device, const moeblas_gemm_desc* desc, moeblas_plan** plan) {
    return make_plan<GemmOperation>(__func__, device, desc, plan);
}

moeblas_status moeblas_gemm(const moeblas_plan* plan, const moeblas_gemm_args* args, moeblas_buffer workspace,
                            moeblas_stream stream) {
    return run_plan<GemmOperation>(__func__, plan, args, workspace, stream);
}

moeblas_status moeblas_gemms(int64_t count, const moeblas_plan* const* plans, const moeblas_gemm_args* const* args,
                             moeblas_buffer workspace, moeblas_stream stream) {
    return guard(__func__, [&] { run_gemms(count, plans, args, workspace, stream); });
}

moeblas_status moeblas_plan_route(moeblas_device* device, const moeblas_route_desc* desc, moeblas_plan** plan) {
    return make_plan<RouteOperation>(__func__, device, desc, plan);
}

moeblas_status moeblas_route(const moeblas_plan* plan, const moeblas_route_args* args, moeblas_buffer workspace,
                             moeblas_stream stream) {
    return run_plan<RouteOperation>(__func__, plan, args, workspace, stream);
}

moeblas_status moeblas_plan_sort(moeblas_device* device, const moeblas_sort_desc* desc, moeblas_plan** plan) {
    return make_plan<SortOperation>(__func__, device, desc, plan);
}

moeblas_status moeblas_sort(const moeblas_plan* plan, const moeblas_sort_args* args, moeblas_buffer workspace,
                            moeblas_stream stream) {
    return run_plan<SortOperation>(__func__, plan, args, workspace, stream);
}

moeblas_status moeblas_plan_moe_gemm(moeblas_device* device, const moeblas_moe_gemm_desc* desc, moeblas_plan** plan) {
    return make_plan<MoeGemmOperation>(__func__, device, desc, plan);
}

moeblas_status moeblas_moe_gemm(const moeblas_plan* plan, const moeblas_moe_gemm_args* args, moeblas_buffer workspace,
                                moeblas_stream stream) {
    return run_plan<MoeGemmOperation>(__func__, plan, args, workspace, stream);
}

moeblas_status moeblas_plan_moe(moeblas_device* device, const moeblas_moe_desc* desc, moeblas_plan** plan) {
    return make_plan<MoeOperation>(__func__, device, desc, plan);
}

moeblas_status moeblas_moe(const moeblas_plan* plan, const moeblas_moe_args* args, moeblas_buffer workspace,
                           moeblas_stream stream) {
    return run_plan<MoeOperation>(__func__, plan, args, workspace, stream);
}
