// Each operation as passes over a workspace. A call makes one parallel-for to prepare its inputs, unless they are few,
// and one for its passes.
#include "cpu/plans.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "cpu/gemm/pass.hpp"
#include "cpu/moe/routing.hpp"

namespace moeblas::impl::cpu {
namespace {

// Weights of one layout, and the kernels that multiply by them.
struct Choice {
    Choice(const Context& context, const Layout& layout, Precision precision) {
        if (layout_index(layout) >= kLayouts.size()) {
            fail(MOEBLAS_UNSUPPORTED, "the CPU has no kernel for {}", describe(layout));
        }
        if (precision == Precision::kFp8 || precision == Precision::kBf16) {
            fail(MOEBLAS_UNSUPPORTED, "the CPU has no {} activations: use auto or f32",
                 precision == Precision::kFp8 ? "fp8" : "bf16");
        }
        if (precision == Precision::kInt8) precision = Precision::kAuto;
        pipeline = &context.set.kernels->pipelines[layout_index(layout)][static_cast<size_t>(precision)];
        text =
            fmt::format("{} {} x {}", context.set.name, pipeline->input.group != 0 ? "int8" : "f32", describe(layout));
    }
    const Pipeline* pipeline;
    std::string text;
};

// A main product and perhaps a gate, which read the same x.
class GatedChoice {
public:
    GatedChoice(const Context& context, const Layout& main, const std::optional<Layout>& gate, Precision precision,
                bool reordered = false)
        : main_(context, main, precision), reordered_(reordered) {
        if (gate) gate_.emplace(context, *gate, precision);
    }

    std::string text() const {
        return gate_ && gate_->text != main_.text ? fmt::format("{}, gate: {}", main_.text, gate_->text) : main_.text;
    }

    void lay_out(Pass& pass, int64_t rows, int64_t columns, WorkspaceAllocator& allocator) const {
        pass.main = {main_.pipeline, {}, Inputs(main_.pipeline->input, rows, columns, allocator)};
        if (!gate_) return;
        pass.gate = {gate_->pipeline, {}, pass.main.inputs};
        if (has_two_inputs() || reordered_) pass.gate.inputs = Inputs(gate_->pipeline->input, rows, columns, allocator);
    }

    void prepare(const Kernels& kernels, const Pass& pass, const View& x, int64_t row) const {
        pass.main.inputs.prepare(kernels, x, row);
        if (has_two_inputs()) pass.gate.inputs.prepare(kernels, x, row);
    }

    // For a pass whose projections are known. One gather serves both where their order is the same.
    void share_inputs(Pass& pass) const {
        if (!has_two_inputs() && pass.main.projection.shares_order(pass.gate.projection))
            pass.gate.inputs = pass.main.inputs;
    }

    // A row for one pair, in its expert's order of columns.
    void gather(const Kernels& kernels, const Pass& pass, const View& x, int64_t position, int32_t expert) const {
        const auto gather_for = [&](const Operand& operand) {
            const View& order = operand.projection.order;
            operand.inputs.gather(kernels, x, position / pass.pairs.top_k,
                                  order ? order.row<const int32_t>(expert) : nullptr, position);
        };
        gather_for(pass.main);
        if (gate_ && pass.gate.inputs.row(0) != pass.main.inputs.row(0)) gather_for(pass.gate);
    }

private:
    bool has_two_inputs() const { return gate_ && gate_->pipeline->input != main_.pipeline->input; }

    Choice main_;
    std::optional<Choice> gate_;
    bool reordered_;
};

// Which pairs take part. The tables may be the caller's, so nothing in them is trusted.
void mark_present(const Pairs& pairs, int64_t count, uint8_t* present) {
    require(pairs.offsets[0] == 0, "offsets must start at 0, got {}", pairs.offsets[0]);
    for (int32_t expert = 0; expert < pairs.experts; ++expert) {
        const int32_t end = pairs.offsets[expert + 1];
        require(pairs.offsets[expert] <= end && end <= count, "offsets[{}] must be from {} to {}, got {}", expert + 1,
                pairs.offsets[expert], count, end);
    }
    std::fill_n(present, count, 0);
    for (int32_t index = 0; index < pairs.offsets[pairs.experts]; ++index) {
        const int32_t position = pairs.positions[index];
        require(position >= 0 && position < count && present[position] == 0,
                "positions must be distinct and from 0 to {}, but positions[{}] is {}", count - 1, index, position);
        present[position] = 1;
    }
}

bool any_present(const uint8_t* present, int64_t token, int32_t top_k) {
    return std::any_of(present + token * top_k, present + (token + 1) * top_k, [](uint8_t flag) { return flag != 0; });
}

template <class Derived, class Call>
class PassPlan : public WorkspacePlan<Derived, Call> {
public:
    explicit PassPlan(const Context& context) : isa(*context.set.kernels), threads(context.threads) {}

protected:
    const Kernels& isa;
    int threads;
};

class GemmPlan final : public PassPlan<GemmPlan, GemmCall> {
public:
    GemmPlan(const Context& context, const GemmProblem& problem)
        : PassPlan(context), problem_(problem), choice_(context, problem.layout, {}, problem.precision) {}

    std::string kernels() const override { return choice_.text(); }

    Pass lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        Pass pass{.rows = problem_.n};
        choice_.lay_out(pass, tokens, problem_.k, allocator);
        return pass;
    }

    void launch(const GemmCall& call, Pass pass, Stream stream) const {
        const Team team(stream, threads);
        if (call.alpha == 0) return scale_output(isa, call, problem_.n, team);
        const int32_t offsets[] = {0, static_cast<int32_t>(call.tokens)};
        pass.pairs = {1, 1, offsets, nullptr};
        pass.main.projection = call.projection;
        pass.alpha = call.alpha;
        pass.y = call.y;
        pass.beta = call.beta;
        team.for_each(call.tokens, tokens_per_task(problem_.k),
                      [&](int64_t token) { choice_.prepare(isa, pass, call.x, token); });
        Scheduler::Run room{};
        run_pass(isa, pass, team, &room);
    }

private:
    GemmProblem problem_;
    GatedChoice choice_;
};

class MoeGemmPlan final : public PassPlan<MoeGemmPlan, MoeGemmCall> {
public:
    MoeGemmPlan(const Context& context, const MoeGemmProblem& problem)
        : PassPlan(context), problem_(problem), choice_(context, problem.layout, problem.gate, problem.precision) {}

    std::string kernels() const override { return choice_.text(); }

    struct Parts {
        Scheduler::Run* runs;
        uint8_t* present;
        Pass pass;
        Combiner combiner;
    };

    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        const int64_t pairs = tokens * problem_.top_k;
        Parts parts{allocator.take<Scheduler::Run>(problem_.experts), allocator.take<uint8_t>(pairs)};
        choice_.lay_out(parts.pass, problem_.input_per_pair ? pairs : tokens, problem_.k, allocator);
        if (problem_.combine) parts.combiner = Combiner(isa, tokens, problem_.top_k, problem_.n, allocator);
        return parts;
    }

    void launch(const MoeGemmCall& call, Parts parts, Stream stream) const {
        const Team team(stream, threads);
        const int32_t top_k = problem_.top_k;
        Pass& pass = parts.pass;
        pass.pairs = {problem_.experts, top_k, call.offsets.row<const int32_t>(0),
                      call.positions.row<const int32_t>(0)};
        pass.rows = problem_.n;
        pass.main.projection = call.projection;
        pass.gate.projection = call.gate;
        pass.input_row = problem_.input_per_pair ? Pass::kPosition : Pass::kToken;
        pass.activation = problem_.activation;
        pass.y = call.y;
        if (problem_.combine) pass.combiner = &parts.combiner;
        parts.combiner.bind({parts.present, call.routing_weights, call.addend, call.y});

        mark_present(pass.pairs, call.tokens * top_k, parts.present);
        const int64_t grain = tokens_per_task(problem_.k * (problem_.input_per_pair ? top_k : 1));
        team.for_each(call.tokens, grain, [&](int64_t token) {
            if (problem_.input_per_pair) {
                for (int64_t position = token * top_k; position < (token + 1) * top_k; ++position) {
                    if (parts.present[position] != 0) choice_.prepare(isa, pass, call.x, position);
                }
            } else if (any_present(parts.present, token, top_k)) {
                choice_.prepare(isa, pass, call.x, token);
            }
            if (problem_.combine) parts.combiner.start(token);
        });
        run_pass(isa, pass, team, parts.runs);
    }

private:
    MoeGemmProblem problem_;
    GatedChoice choice_;
};

class MoePlan final : public PassPlan<MoePlan, MoeCall> {
public:
    MoePlan(const Context& context, const MoeProblem& problem)
        : PassPlan(context),
          problem_(problem),
          up_(context, problem.up, problem.gate, problem.precision, problem.reordered),
          down_(context, problem.down, {}, problem.precision) {}

    std::string kernels() const override { return fmt::format("up: {}; down: {}", up_.text(), down_.text()); }

    struct Parts {
        Scheduler::Run* runs;
        int32_t *offsets, *positions;
        uint8_t* present;
        Combiner combiner;
        Pass up, down;
    };

    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        const int64_t pairs = tokens * problem_.top_k;
        Parts parts{allocator.take<Scheduler::Run>(2 * int64_t{problem_.experts}),
                    allocator.take<int32_t>(problem_.experts + 1), allocator.take<int32_t>(pairs),
                    allocator.take<uint8_t>(pairs), Combiner(isa, tokens, problem_.top_k, problem_.hidden, allocator)};
        up_.lay_out(parts.up, problem_.reordered ? pairs : tokens, problem_.hidden, allocator);
        down_.lay_out(parts.down, pairs, problem_.width, allocator);
        return parts;
    }

    void launch(const MoeCall& call, Parts parts, Stream stream) const {
        const Team team(stream, threads);
        Pass& up = parts.up;
        Pass& down = parts.down;
        up.pairs = down.pairs = {problem_.experts, problem_.top_k, parts.offsets, parts.positions};
        up.rows = problem_.width;
        up.main.projection = call.up;
        up.gate.projection = call.gate;
        up.input_row = problem_.reordered ? Pass::kPosition : Pass::kToken;
        up_.share_inputs(up);
        up.input_weights = problem_.weight_on_input ? call.routing_weights : View{};
        up.activation = problem_.activation;
        up.next_inputs = &down.main.inputs;
        down.rows = problem_.hidden;
        down.main.projection = call.down;
        down.input_row = Pass::kSorted;
        down.combiner = &parts.combiner;
        parts.combiner.bind(
            {parts.present, problem_.weight_on_input ? View{} : call.routing_weights, call.addend, call.y});

        sort_pairs(call.ids, call.tokens, {problem_.experts, problem_.top_k}, parts.offsets, parts.positions);
        mark_present(up.pairs, call.tokens * problem_.top_k, parts.present);
        const int64_t grain = tokens_per_task(problem_.hidden * (problem_.reordered ? problem_.top_k : 1));
        team.for_each(call.tokens, grain, [&](int64_t token) {
            if (problem_.reordered) {
                for (int32_t slot = 0; slot < problem_.top_k; ++slot) {
                    const int32_t expert = call.ids.expert(token, slot, problem_.experts);
                    if (expert >= 0) up_.gather(isa, up, call.x, token * problem_.top_k + slot, expert);
                }
            } else if (any_present(parts.present, token, problem_.top_k)) {
                up_.prepare(isa, up, call.x, token);
            }
            parts.combiner.start(token);
        });
        run_passes(isa, up, down, team, parts.runs);
    }

private:
    MoeProblem problem_;
    GatedChoice up_, down_;
};

class RoutePlan final : public Plan<RouteCall> {
public:
    RoutePlan(const Context& context, const Router& router) : router_(router), threads_(context.threads) {}

    int64_t workspace_bytes(int64_t /*tokens*/) const override { return 0; }
    std::string kernels() const override { return "scalar top-k"; }
    void run(const RouteCall& call, Address /*workspace*/, Stream stream) const override {
        route(router_, call, Team(stream, threads_));
    }

private:
    Router router_;
    int threads_;
};

class SortPlan final : public Plan<SortCall> {
public:
    explicit SortPlan(const SortProblem& problem) : problem_(problem) {}

    int64_t workspace_bytes(int64_t /*tokens*/) const override { return 0; }
    std::string kernels() const override { return "counting sort"; }
    void run(const SortCall& call, Address /*workspace*/, Stream /*stream*/) const override {
        sort_pairs(call.ids, call.tokens, problem_, call.offsets.row<int32_t>(0), call.positions.row<int32_t>(0));
    }

private:
    SortProblem problem_;
};

}  // namespace

void scale_output(const Kernels& isa, const GemmCall& call, int64_t rows, const Team& team) {
    constexpr int64_t kPiece = 256;
    const View& bias = call.projection.bias;
    team.for_each(call.tokens, tokens_per_task(rows), [&](int64_t token) {
        for (int64_t column = 0; column < rows; column += kPiece) {
            const auto count = static_cast<int>(std::min(kPiece, rows - column));
            std::byte* y = element_at(call.y, token, column);
            float values[kPiece] = {};
            if (bias) isa.add(1, element_at(bias, 0, column), bias.element, count, values);
            if (call.beta != 0) isa.add(call.beta, y, call.y.element, count, values);
            isa.store(values, count, call.y.element, y);
        }
    });
}

std::unique_ptr<Plan<GemmCall>> make_plan(const Context& context, const GemmProblem& problem) {
    return std::make_unique<GemmPlan>(context, problem);
}
std::unique_ptr<Plan<RouteCall>> make_plan(const Context& context, const Router& router) {
    return std::make_unique<RoutePlan>(context, router);
}
std::unique_ptr<Plan<SortCall>> make_plan(const Context& /*engine*/, const SortProblem& problem) {
    return std::make_unique<SortPlan>(problem);
}
std::unique_ptr<Plan<MoeGemmCall>> make_plan(const Context& context, const MoeGemmProblem& problem) {
    return std::make_unique<MoeGemmPlan>(context, problem);
}
std::unique_ptr<Plan<MoeCall>> make_plan(const Context& context, const MoeProblem& problem) {
    return std::make_unique<MoePlan>(context, problem);
}

}  // namespace moeblas::impl::cpu
