#include "cpu/gemm/pass.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "cpu/gemm/macro_kernel.hpp"

namespace moeblas::impl::cpu {
namespace {

// What one thread needs for its items. It lives on that thread's stack, so that no workspace depends on the threads,
// and with the MacroKernel below it, it must fit the 128 KiB that musl gives a thread. Borrowed weights, grids and a
// matrix unit need room there, so with them a gate has no sums of its own, and takes half of the others.
template <bool kGateHasOwnSums>
class Worker {
public:
    Worker(const Kernels& kernels, const Pass& pass) : kernels_(kernels), pass_(pass) {}

    void run(const WorkTile& item, const WorkTile& next) {
        if (item.panels == 0) return;
        const bool gated = pass_.gate.pipeline != nullptr;
        const Operand& leading = gated ? pass_.gate : pass_.main;
        int32_t rows[kBatchTokens];
        for (int pair = 0; pair < item.pairs; ++pair) {
            const int32_t sorted = item.first_pair + pair;
            const int32_t position = pass_.pairs.positions != nullptr ? pass_.pairs.positions[sorted] : sorted;
            rows[pair] = pass_.input_row == Pass::kToken    ? position / pass_.pairs.top_k
                         : pass_.input_row == Pass::kSorted ? sorted
                                                            : position;
            positions_[pair] = position;
        }
        batch_.assign(pass_.main.inputs, std::span(rows, item.pairs));
        if (gated) gate_batch_.assign(pass_.gate.inputs, std::span(rows, item.pairs));

        const bool few = item.pairs <= kBatchTokens / 2;
        const int batch_panels = kGateHasOwnSums || !gated || few ? kBatchPanels : kBatchPanels / 2;
        gate_sums_ = sums_ + (kGateHasOwnSums ? kSums : few ? kSums / 2 : batch_panels * kPanelRows);

        const int64_t end = item.first_panel + item.panels;
        for (int64_t panel = item.first_panel; panel < end; panel += batch_panels) {
            const auto panels = static_cast<int>(std::min<int64_t>(batch_panels, end - panel));
            const PanelRef main = at(pass_.main, item.expert, panel);
            const PanelRef after = panel + panels < end ? at(leading, item.expert, panel + panels)
                                   : next.panels > 0    ? at(leading, next.expert, next.first_panel)
                                                        : PanelRef{};
            if (gated) {
                const PanelRef gate = at(pass_.gate, item.expert, panel);
                multiply({*pass_.gate.pipeline, gate, panels, gate_batch_, main}, gate_sums_);
            }
            for (int pair = 0; pair < item.pairs; ++pair) outputs_[pair] = output(item, pair, panel);
            multiply({*pass_.main.pipeline, main, panels, batch_, after, outputs_, output_panel_bytes()}, sums_);
            for (int pair = 0; pair < item.pairs; ++pair) finish(item, pair, panel, panels);
        }
        if (pass_.combiner == nullptr) return;
        for (int pair = 0; pair < item.pairs; ++pair) {
            pass_.combiner->deliver(positions_[pair], item.first_panel, item.panels);
        }
    }

private:
    static constexpr int kSums = kBatchTokens * kSumsStride;

    static PanelRef at(const Operand& operand, int32_t expert, int64_t panel) {
        return {static_cast<const CpuWeights*>(operand.projection.weights), expert, panel};
    }

    std::byte* output(const WorkTile& item, int pair, int64_t panel) const {
        if (pass_.next_inputs != nullptr) return pass_.next_inputs->at(item.first_pair + pair, panel * kPanelRows);
        if (pass_.combiner != nullptr)
            return reinterpret_cast<std::byte*>(pass_.combiner->partial(positions_[pair], panel));
        return element_at(pass_.y, positions_[pair], panel * kPanelRows);
    }

    int output_panel_bytes() const {
        if (pass_.next_inputs != nullptr) return step_bytes(pass_.next_inputs->form());
        return kPanelRows * element_bytes(pass_.combiner != nullptr ? Element::kF32 : pass_.y.element);
    }

    void finish(const WorkTile& item, int pair, int64_t panel, int panels) {
        const int32_t position = positions_[pair];
        const int64_t column = panel * kPanelRows;
        const auto count = static_cast<int>(std::min<int64_t>(panels * kPanelRows, pass_.rows - column));
        const int32_t top_k = pass_.pairs.top_k;
        const float scale = pass_.input_weights
                                ? pass_.input_weights.row<const float>(position / top_k)[position % top_k]
                                : pass_.alpha;
        const auto scale_and_bias = [&](const Operand& operand, float* sums) {
            if (scale != 1) kernels_.scale(scale, count, sums);
            const View& scales = operand.projection.scales;
            if (scales) kernels_.scale(scales.row<const float>(0)[item.expert], count, sums);
            const View& bias = operand.projection.bias;
            if (bias) kernels_.add(1, element_at(bias, item.expert, column), bias.element, count, sums);
            return sums;
        };

        float* values = scale_and_bias(pass_.main, sums_ + pair * kSumsStride);
        const float* gate =
            pass_.gate.pipeline != nullptr ? scale_and_bias(pass_.gate, gate_sums_ + pair * kSumsStride) : nullptr;
        if (gate != nullptr || pass_.activation.function != Activation::kIdentity) {
            kernels_.activate(pass_.activation, gate, count, values);
        }

        if (pass_.next_inputs != nullptr) {
            pass_.next_inputs->write(kernels_, item.first_pair + pair, column, values, count, kActivatedOutliers);
        } else if (pass_.combiner != nullptr) {
            kernels_.store(values, count, Element::kF32, outputs_[pair]);
        } else {
            if (pass_.beta != 0) kernels_.add(pass_.beta, outputs_[pair], pass_.y.element, count, values);
            kernels_.store(values, count, pass_.y.element, outputs_[pair]);
        }
    }

    const Kernels& kernels_;
    const Pass& pass_;
    int32_t positions_[kBatchTokens];
    TokenBatch batch_, gate_batch_;
    std::byte* outputs_[kBatchTokens];
    float* gate_sums_;
    alignas(kCacheLine) float sums_[kGateHasOwnSums ? 2 * kSums : kSums];
};

// A line of its own: every thread writes this, and reads its neighbours on the stack.
struct alignas(kCacheLine) Counter {
    std::atomic<int64_t> next = 0;
    int64_t take() { return next.fetch_add(1, std::memory_order_relaxed); }
};

// Out of line, so that only one kind of Worker is on the stack.
template <bool kGateHasOwnSums>
[[gnu::noinline]] void take_tiles(const Kernels& kernels, const Pass& pass, const Scheduler& scheduler,
                                  Counter& counter) {
    Worker<kGateHasOwnSums> worker(kernels, pass);
    for (int64_t index = counter.take(); index < scheduler.size();) {
        const int64_t next = scheduler.may_look_ahead(index) ? counter.take() : -1;
        worker.run(scheduler[index], next >= 0 ? scheduler[next] : WorkTile{});
        index = next >= 0 ? next : counter.take();
    }
}

bool spares_stack(const Operand& operand) {
    const auto* weights = static_cast<const CpuWeights*>(operand.projection.weights);
    return operand.pipeline != nullptr && !weights->borrowed() && weights->layout().codes != Codes::kGrid &&
           operand.pipeline->staged.unit.enter == nullptr;
}

}  // namespace

void run_pass(const Kernels& kernels, const Pass& pass, const Team& team, Scheduler::Run* room) {
    const Scheduler scheduler(pass.pairs.offsets, pass.pairs.experts, ceil_div(pass.rows, kPanelRows),
                              pass.combiner != nullptr, team.size(), room);
    const auto work = spares_stack(pass.main) && spares_stack(pass.gate) ? take_tiles<true> : take_tiles<false>;
    Counter counter;
    team.run(scheduler.size(), [&] { work(kernels, pass, scheduler, counter); });
}

}  // namespace moeblas::impl::cpu
