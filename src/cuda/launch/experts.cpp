#include "cuda/launch/experts.hpp"

#include <fmt/format.h>

namespace moeblas::impl::cuda {

ExpertsLauncher::ExpertsLauncher(const DeviceContext& device, const MoeProblem& problem)
    : device_(device), problem_(problem), up_(device, gpu::up_of(problem)), down_(device, gpu::down_of(problem)) {}

std::string ExpertsLauncher::kernels() const { return fmt::format("up: {}; down: {}", up_.kernels(), down_.kernels()); }

ExpertsLauncher::Parts ExpertsLauncher::lay_out(WorkspaceAllocator& allocator, int64_t tokens, bool wide) const {
    const MoeShape shape = shape_of(tokens);
    const Element operand = operand_element(problem_.precision);
    const auto take_source = [&] {
        if (!problem_.reordered) return Source{{}, up_.take_input(allocator, tokens)};
        return Source{take_rows(allocator, shape.pairs(), problem_.hidden, operand),
                      up_.take_input(allocator, shape.pairs(), true)};
    };
    return {Sorter::take(allocator, shape),
            allocator.take<int32_t>(shape.pairs()),
            take_source(),
            problem_.reordered && problem_.gate ? take_source() : Source{},
            up_.take_gate_values(allocator, shape.pairs()),
            take_rows(allocator, shape.pairs(), problem_.width, operand),
            down_.take_input(allocator, shape.pairs(), true),
            take_rows(allocator, shape.pairs(), problem_.hidden, wide ? Element::kF32 : operand)};
}

Work ExpertsLauncher::list(const Queue& queue, const MoeCall& call, const Parts& parts) const {
    const bool dense = !call.ids.ids && !call.ids.map;
    Work work = up_.schedule(shape_of(call.tokens), dense ? TileList{} : parts.list);
    work.ids = call.ids;
    if (!dense && work.pairs <= kFewPairs) work.source = Work::kFew, work.settled = call.may_overlap;
    if (work.source == Work::kListed) Sorter::list(work, call.ids, parts.positions, queue);
    return work;
}

bool ExpertsLauncher::can_route(int64_t tokens) const {
    return up_.serves_few(tokens) && up_.has_one_pass() && shape_of(tokens).pairs() <= kFewPairs &&
           !problem_.reordered && !problem_.weight_on_input;
}

bool ExpertsLauncher::can_hand_over(int64_t tokens) const {
    // Rows that are polled for come more slowly than rows that are copied, which a deep GEMM would feel.
    constexpr int kMostWidth = 1536;
    return device_.kernels.hands_over && problem_.width <= kMostWidth && up_.serves_few(tokens) &&
           down_.serves_few(tokens) && problem_.width % kRowPadding == 0 && problem_.hidden % kRowPadding == 0;
}

ExpertsLauncher::Gemms ExpertsLauncher::start(const Queue& queue, const MoeCall& call, Work work, const Parts& parts,
                                              bool hands_over) const {
    const MoeShape shape = shape_of(call.tokens);
    const auto read = [&](const View& order, const Source& source) {
        if (!problem_.reordered) return up_.prepare_tokens(queue, call.x, source.spare, work);
        launch_reorder(queue, shape.pairs(),
                       {call.x, source.reordered, order, call.ids, static_cast<int32_t>(problem_.hidden), shape.experts,
                        shape.top_k});
        return up_.prepare_input(queue, source.reordered, source.spare, shape.pairs());
    };
    const Input in = read(call.up.order, parts.up);
    const bool own_order = call.gate.order && !call.gate.shares_order(call.up);
    const Input gate_in = own_order ? read(call.gate.order, parts.gate) : Input{};
    const EpilogueParams activate{.out = parts.activated,
                                  .input_weights = problem_.weight_on_input ? call.routing_weights : View{},
                                  .gate_values = parts.gate_values,
                                  .activation = problem_.activation,
                                  .alpha = 1};
    Launch up = up_.start(queue, work, {call.up, call.gate, in, problem_.reordered, activate, gate_in});
    up.params.input_settled =
        call.may_overlap && work.settled && in.rows == call.x.address.pointer() && up_.has_one_pass();
    work.settled = true;
    const Input activated = down_.input_for(parts.activated, parts.spare);
    Launch down = down_.start(queue, down_.may_split_k() ? work : down_.spread(work, down_.n_tiles()),
                              {call.down, {}, activated, true, {.out = parts.products, .alpha = 1}});
    up.params.next = look_ahead_to(down.params);
    if (up_.has_one_pass()) up.params.warm = warm_experts(device_, shape, up.params);
    if (hands_over) {
        up.params.hands_over = down.params.hands_over = down.params.input_settled = true;
        down.params.in_form = InputForm::kPending;
        share_sms(device_, up, down);
    }
    return {up, down};
}

void ExpertsLauncher::finish(const Queue& queue, const Gemms& gemms, const Parts& parts) const {
    queue.launch(gemms.up);
    down_.prepare_input(queue, parts.activated, parts.spare, gemms.down.params.work.pairs);
    queue.launch(gemms.down);
}

gpu::Combination ExpertsLauncher::combination(const MoeCall& call, const Parts& parts, bool hands_over) const {
    gpu::Combination step = gpu::combination_of(problem_, call, parts.products);
    step.pending = hands_over;
    return step;
}

gpu::Combination ExpertsLauncher::run(const MoeCall& call, const Parts& parts, const Queue& queue) const {
    const bool hands_over = can_hand_over(call.tokens);
    finish(queue, start(queue, call, list(queue, call, parts), parts, hands_over), parts);
    return combination(call, parts, hands_over);
}

}  // namespace moeblas::impl::cuda
