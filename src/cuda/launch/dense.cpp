// Dense GEMMs. Several of one input convert it once, and then run side by side on different SMs.
#include <algorithm>

#include "backend/gemms.hpp"
#include "cuda/launch/launchers.hpp"
#include "cuda/launch/plans.hpp"

namespace moeblas::impl::cuda {
namespace {

class DensePlan final : public WorkspacePlan<DensePlan, GemmCall>, public JointGemms {
public:
    DensePlan(const DeviceContext& device, const GemmProblem& problem)
        : device_(device), gemm_(device, {problem.precision, problem.layout, {}, problem.n, problem.k}) {
        if (gemm_.precision() == Precision::kBf16)
            device.load_for_sharing(relay_kernel(), device.shared_bytes - kSharedStorageBytes);
    }

    std::string kernels() const override { return gemm_.kernels(); }
    Input lay_out(WorkspaceAllocator& allocator, int64_t tokens) const { return gemm_.take_input(allocator, tokens); }

    void launch(const GemmCall& call, const Input& spare, Stream stream) const {
        const PlannedGemm only{this, call};
        launch_alike({&only, 1}, spare, {device_, stream});
    }

    bool run_together(std::span<const PlannedGemm> gemms, Address workspace, Stream stream) const override {
        const auto is_like_this = [&](const PlannedGemm& gemm) {
            const auto* plan = dynamic_cast<const DensePlan*>(gemm.plan);
            return plan != nullptr && plan->gemm_.precision() == gemm_.precision() && gemm.call.alpha != 0;
        };
        if (!std::ranges::all_of(gemms, is_like_this)) return false;
        WorkspaceAllocator allocator(workspace);
        launch_alike(gemms, lay_out(allocator, gemms[0].call.tokens), {device_, stream});
        return true;
    }

private:
    static const GemmLauncher& launcher_of(const PlannedGemm& gemm) {
        return static_cast<const DensePlan*>(gemm.plan)->gemm_;
    }

    static GemmLauncher::Operands operands_of(const GemmCall& call, const Input& in) {
        return {call.projection, {}, in, false, {.out = call.y, .alpha = call.alpha, .beta = call.beta}};
    }

    // False, with nothing done, unless they have few enough tokens and strips. That kernel reads f32 itself.
    bool launch_as_relay(std::span<const PlannedGemm> gemms, const Input& spare, const Queue& queue) const {
        if (gemm_.precision() != Precision::kBf16 || gemms.size() > Relay::kMostGemms) return false;
        const GemmCall& first = gemms[0].call;
        const bool is_wide = is_readable(first.x, Element::kF32);
        const Input in = is_wide ? as_input(first.x, InputForm::kF32) : gemm_.input_for(first.x, spare);
        Relay relay{};
        for (RelayGemm* to = relay.gemms; const auto& gemm : gemms)
            to++->params = launcher_of(gemm).describe_dense(first.tokens, operands_of(gemm.call, in));
        const std::optional<Grid> grid = configure_relay(device_, gemms.size(), relay);
        if (!grid) return false;
        if (!is_wide) gemm_.prepare_input(queue, first.x, spare, first.tokens);
        queue.launch(relay_kernel(), *grid, relay);
        return true;
    }

    void launch_alike(std::span<const PlannedGemm> gemms, const Input& spare, const Queue& queue) const {
        const GemmCall& first = gemms[0].call;
        if (launch_as_relay(gemms, spare, queue)) return;
        int n_tiles = 0;
        for (const PlannedGemm& gemm : gemms) n_tiles += launcher_of(gemm).n_tiles();
        Work work = gemm_.schedule({first.tokens}, {});
        if (gemms.size() > 1 || !gemm_.may_split_k()) work = gemm_.spread(work, n_tiles);
        const Input in = first.alpha != 0 ? gemm_.prepare_tokens(queue, first.x, spare, work) : spare;
        const int64_t spare_sms =
            device_.sm_count - ceil_div(first.tokens, work.list.block_m.value()) * gemm_.n_tiles();
        for (const PlannedGemm& gemm : gemms) {
            const bool follows = &gemm != gemms.data();
            // Those that follow start later, so they share the SMs that the first leaves.
            const int sms = follows ? static_cast<int>(std::max<int64_t>(spare_sms, 0)) * launcher_of(gemm).n_tiles() /
                                          (n_tiles - gemm_.n_tiles())
                            : gemms.size() == 1 ? device_.sm_count
                                                : 0;
            GemmLauncher::Operands operands = operands_of(gemm.call, in);
            operands.sms = sms;
            Launch launch = launcher_of(gemm).start(queue, work, operands);
            launch.params.input_settled = follows;
            // The next GEMM could not stream its weights meanwhile, for want of idle SMs.
            const bool crowds = n_tiles <= device_.sm_count && 2 * n_tiles > device_.sm_count;
            if (crowds && gemms.size() == 1 && gemm_.serves_few(first.tokens)) leave_half_an_sm(device_, launch);
            queue.launch(launch);
        }
    }

    const DeviceContext& device_;
    GemmLauncher gemm_;
};

}  // namespace

std::unique_ptr<Plan<GemmCall>> make_plan(const DeviceContext& device, const GemmProblem& problem) {
    return std::make_unique<DensePlan>(device, problem);
}

}  // namespace moeblas::impl::cuda
