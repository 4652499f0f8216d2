// Each operation as passes over a workspace. A call makes one parallel-for to prepare its inputs, unless they are few,
// and one for its passes.
#include "cpu/plans.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "cpu/gemm/operands.hpp"
#include "cpu/moe/routing.hpp"

namespace moeblas::impl::cpu {
namespace {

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

    std::string kernels() const override { return choice_.text; }

    Operands lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        return {choice_, {.tokens = tokens, .top_k = 1, .columns = problem_.k}, allocator};
    }

    void launch(const GemmCall& call, Operands operands, Stream stream) const {
        const Team team(stream, threads);
        if (call.alpha == 0) return scale_output(isa, call, problem_.n, team);
        const int32_t offsets[] = {0, static_cast<int32_t>(call.tokens)};
        Pass& pass = operands.bind({1, 1, offsets, nullptr}, problem_.n, call.projection, {});
        pass.alpha = call.alpha;
        pass.y = call.y;
        pass.beta = call.beta;
        team.for_each(call.tokens, tokens_per_task(problem_.k),
                      [&](int64_t token) { operands.prepare(isa, call.x, token); });
        Scheduler::Run room{};
        run_pass(isa, pass, team, &room);
    }

private:
    GemmProblem problem_;
    Choice choice_;
};

class MoeGemmPlan final : public PassPlan<MoeGemmPlan, MoeGemmCall> {
public:
    MoeGemmPlan(const Context& context, const MoeGemmProblem& problem)
        : PassPlan(context), problem_(problem), choice_(context, problem.layout, problem.gate, problem.precision) {}

    std::string kernels() const override { return choice_.text; }

    struct Parts {
        Scheduler::Run* runs;
        uint8_t* present;
        Operands operands;
        Combiner combiner;
    };

    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        const int64_t pairs = tokens * problem_.top_k;
        Parts parts{
            allocator.take<Scheduler::Run>(problem_.experts),
            allocator.take<uint8_t>(pairs),
            {choice_,
             {tokens, problem_.top_k, problem_.k, problem_.input_per_pair ? Operands::kPairs : Operands::kTokens},
             allocator}};
        if (problem_.combine) parts.combiner = Combiner(isa, tokens, problem_.top_k, problem_.n, allocator);
        return parts;
    }

    void launch(const MoeGemmCall& call, Parts parts, Stream stream) const {
        const Team team(stream, threads);
        const int32_t top_k = problem_.top_k;
        const Pairs pairs{problem_.experts, top_k, call.offsets.row<const int32_t>(0),
                          call.positions.row<const int32_t>(0)};
        mark_present(pairs, call.tokens * top_k, parts.present);
        Pass& pass = parts.operands.bind(pairs, problem_.n, call.projection, call.gate);
        pass.activation = problem_.activation;
        pass.y = call.y;
        if (problem_.combine) pass.combiner = &parts.combiner;
        parts.combiner.bind({parts.present, call.routing_weights, call.addend, call.y});

        const int64_t grain = tokens_per_task(problem_.k * (problem_.input_per_pair ? top_k : 1));
        team.for_each(call.tokens, grain, [&](int64_t token) {
            parts.operands.prepare(isa, call.x, token, parts.present);
            if (problem_.combine) parts.combiner.start(token);
        });
        run_pass(isa, pass, team, parts.runs);
    }

private:
    MoeGemmProblem problem_;
    Choice choice_;
};

class MoePlan final : public PassPlan<MoePlan, MoeCall> {
public:
    MoePlan(const Context& context, const MoeProblem& problem)
        : PassPlan(context),
          problem_(problem),
          up_(context, problem.up, problem.gate, problem.precision),
          down_(context, problem.down, {}, problem.precision) {}

    std::string kernels() const override { return fmt::format("up: {}; down: {}", up_.text, down_.text); }

    struct Parts {
        Scheduler::Run* runs;
        int32_t *offsets, *positions;
        uint8_t* present;
        Combiner combiner;
        Operands up, down;
    };

    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        const int64_t pairs = tokens * problem_.top_k;
        const auto source = problem_.reordered ? Operands::kReorderedTokens : Operands::kTokens;
        return {allocator.take<Scheduler::Run>(2 * int64_t{problem_.experts}),
                allocator.take<int32_t>(problem_.experts + 1),
                allocator.take<int32_t>(pairs),
                allocator.take<uint8_t>(pairs),
                Combiner(isa, tokens, problem_.top_k, problem_.hidden, allocator),
                {up_, {tokens, problem_.top_k, problem_.hidden, source}, allocator},
                {down_, {tokens, problem_.top_k, problem_.width, Operands::kEarlierPass}, allocator}};
    }

    void launch(const MoeCall& call, Parts parts, Stream stream) const {
        const Team team(stream, threads);
        const Pairs pairs{problem_.experts, problem_.top_k, parts.offsets, parts.positions};
        sort_pairs(call.ids, call.tokens, {problem_.experts, problem_.top_k}, parts.offsets, parts.positions);
        mark_present(pairs, call.tokens * problem_.top_k, parts.present);

        Pass& up = parts.up.bind(pairs, problem_.width, call.up, call.gate);
        Pass& down = parts.down.bind(pairs, problem_.hidden, call.down, {});
        up.input_weights = problem_.weight_on_input ? call.routing_weights : View{};
        up.activation = problem_.activation;
        up.next = &down;
        down.combiner = &parts.combiner;
        parts.combiner.bind(
            {parts.present, problem_.weight_on_input ? View{} : call.routing_weights, call.addend, call.y});

        const int64_t grain = tokens_per_task(problem_.hidden * (problem_.reordered ? problem_.top_k : 1));
        team.for_each(call.tokens, grain, [&](int64_t token) {
            parts.up.prepare(isa, call.x, token, parts.present, call.ids);
            parts.combiner.start(token);
        });
        run_passes(isa, up, down, team, parts.runs);
    }

private:
    MoeProblem problem_;
    Choice up_, down_;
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
