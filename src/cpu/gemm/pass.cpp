#include "cpu/gemm/pass.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "cpu/gemm/macro_kernel.hpp"
#include "os/thread_pool.hpp"

namespace moeblas::impl::cpu {
namespace {

PanelRef at(const Operand& operand, int32_t expert, int64_t panel) {
    return {static_cast<const CpuWeights*>(operand.projection.weights), expert, panel};
}

PanelRef read_first(const Pass& pass, int32_t expert, int64_t panel) {
    return at(pass.is_gated() ? pass.gate : pass.main, expert, panel);
}

// Borrowed weights and grids take room on the stack, which the sums then lack.
bool spares_stack(const Operand& operand) {
    const auto* weights = static_cast<const CpuWeights*>(operand.projection.weights);
    return weights == nullptr || (!weights->borrowed() && weights->layout().codes != Codes::kGrid);
}

// A line of its own: every thread writes this, and reads its neighbours on the stack.
struct alignas(kCacheLine) Counter {
    std::atomic<int64_t> value = 0;
};

// A pass's share of the queue.
struct Phase {
    Phase(const Pass& of, const Team& team, Scheduler::Run* room, int64_t first_index)
        : pass(of),
          has_room(spares_stack(of.main) && spares_stack(of.gate)),
          scheduler(of.pairs.offsets, of.pairs.experts, ceil_div(of.rows, kPanelRows), of.combiner != nullptr,
                    team.size(), room, of.least_matrix_pairs, has_room ? kTallBatchTokens : kBatchTokens),
          first(first_index),
          end(first + scheduler.size()) {}

    // What a tile of this phase or of the next reads first.
    PanelRef start_of(int64_t index) const {
        if (index >= end) return next != nullptr ? next->start_of(index) : PanelRef{};
        const WorkTile tile = scheduler[index - first];
        return tile.panels > 0 ? read_first(pass, tile.expert, tile.first_panel) : PanelRef{};
    }

    const Pass& pass;
    bool has_room;  // for twice the sums
    Scheduler scheduler;
    int64_t first, end;
    const Phase* next = nullptr;
};

// One thread's place in the queue. It may take its next tile early, in order to prefetch across the two.
class Ticket {
public:
    explicit Ticket(Counter& queue) : queue_(queue), index_(take()) {}

    int64_t index() const { return index_; }
    void advance() { index_ = ahead_ >= 0 ? std::exchange(ahead_, -1) : take(); }
    // Near the end it could sit on work while others idle. But a tile that waits for memory is short, and loses more by
    // starting cold, once each thread has had the time to take one.
    PanelRef look_ahead(const Phase& phase, const WorkTile& tile, bool has_worked) {
        if (!phase.scheduler.may_look_ahead(index_ - phase.first) &&
            !(has_worked && tile.pairs <= Scheduler::kFewPairs))
            return {};
        return phase.start_of(ahead_ = take());
    }

private:
    int64_t take() { return queue_.value.fetch_add(1, std::memory_order_relaxed); }

    Counter& queue_;
    int64_t index_, ahead_ = -1;
};

// For a panel that no kernel has prefetched. Of a long one, the start is enough.
void fetch_panel(const PanelRef& at) {
    constexpr int64_t kMostChunks = 4;
    for (int64_t chunk = 0; chunk < std::min(at.weights->chunks(), kMostChunks); ++chunk) {
        const Span span = at.weights->memory(at.expert, at.panel, chunk);
        for (int64_t byte = 0; byte < span.bytes; byte += kCacheLine) __builtin_prefetch(span.data + byte, 0, 2);
    }
}

// What one thread needs for its items. It lives on that thread's stack, so that no workspace depends on the threads,
// and with the MacroKernel below it, it must fit the 128 KiB that musl gives a thread.
class Worker {
public:
    Worker(const Kernels& kernels, const Phase& phase) : kernels_(kernels), phase_(phase), pass_(phase.pass) {}

    void run(Ticket& ticket) {
        const WorkTile item = phase_.scheduler[ticket.index() - phase_.first];
        if (item.panels == 0) return;
        if (!phase_.has_room) return run_with_sums<kBatchTokens, kSumsStride>(item, ticket);
        if (pass_.units_for(item.expert) == kMatrixUnit)
            return run_with_sums<kTallBatchTokens, kUnitSumsStride>(item, ticket);
        run_with_sums<2 * kBatchTokens, kSumsStride>(item, ticket);
    }

private:
    // Out of line, so that only one size is on the stack.
    template <int kRows, int kStride>
    [[gnu::noinline]] void run_with_sums(const WorkTile& item, Ticket& ticket) {
        alignas(kCacheLine) float sums[kRows * kStride];
        run_tile(item, ticket, sums, kRows);
    }

    void run_tile(const WorkTile& item, Ticket& ticket, float* sums, int sum_rows) {
        const bool gated = pass_.is_gated();
        const Units units = pass_.units_for(item.expert);
        const Operand::Path &main_path = pass_.main.paths[units], &gate_path = pass_.gate.paths[units];
        const Pass::InputRow input_row = units == kMatrixUnit ? Pass::kSorted : pass_.input_row;
        if (pass_.next != nullptr) next_inputs_ = &pass_.next->main.paths[pass_.next->units_for(item.expert)].inputs;
        if (!has_worked_ && item.pairs <= Scheduler::kFewPairs)
            fetch_panel(read_first(pass_, item.expert, item.first_panel));
        int32_t rows[kTallBatchTokens];
        for (int pair = 0; pair < item.pairs; ++pair) {
            const int32_t sorted = item.first_pair + pair;
            const int32_t position = pass_.pairs.positions != nullptr ? pass_.pairs.positions[sorted] : sorted;
            rows[pair] = input_row == Pass::kToken    ? position / pass_.pairs.top_k
                         : input_row == Pass::kSorted ? sorted
                                                      : position;
            positions_[pair] = position;
        }
        batch_.assign(main_path.inputs, std::span(rows, item.pairs));
        if (gated) gate_batch_.assign(gate_path.inputs, std::span(rows, item.pairs));

        // A gate takes the second half of the rows of sums, or for many pairs of their columns.
        const int stride = sums_stride(*main_path.pipeline);
        const bool few = 2 * item.pairs <= sum_rows;
        const int batch_panels = !gated || few ? kBatchPanels : kBatchPanels / 2;
        float* const gate_sums = sums + (few ? sum_rows / 2 * stride : batch_panels * kPanelRows);

        const int64_t end = item.first_panel + item.panels;
        for (int64_t panel = item.first_panel; panel < end; panel += batch_panels) {
            const auto panels = static_cast<int>(std::min<int64_t>(batch_panels, end - panel));
            const PanelRef main = at(pass_.main, item.expert, panel);
            if (gated) {
                const PanelRef gate = at(pass_.gate, item.expert, panel);
                multiply({*gate_path.pipeline, gate, panels, gate_batch_, main}, gate_sums);
            }
            const PanelRef after = panel + panels < end ? read_first(pass_, item.expert, panel + panels)
                                                        : ticket.look_ahead(phase_, item, gated || has_worked_);
            has_worked_ = true;
            for (int pair = 0; pair < item.pairs; ++pair) outputs_[pair] = output(item, pair, panel);
            multiply({*main_path.pipeline, main, panels, batch_, after, outputs_, output_panel_bytes()}, sums);
            for (int pair = 0; pair < item.pairs; ++pair)
                finish(item, pair, panel, panels, sums + pair * stride, gate_sums + pair * stride);
        }
        if (pass_.combiner == nullptr) return;
        for (int pair = 0; pair < item.pairs; ++pair) {
            pass_.combiner->deliver(positions_[pair], item.first_panel, item.panels);
        }
    }

    std::byte* output(const WorkTile& item, int pair, int64_t panel) const {
        if (next_inputs_ != nullptr) return next_inputs_->at(item.first_pair + pair, panel * kPanelRows);
        if (pass_.combiner != nullptr)
            return reinterpret_cast<std::byte*>(pass_.combiner->partial(positions_[pair], panel));
        return element_at(pass_.y, positions_[pair], panel * kPanelRows);
    }

    int output_panel_bytes() const {
        if (next_inputs_ != nullptr) return step_bytes(next_inputs_->form());
        return kPanelRows * element_bytes(pass_.combiner != nullptr ? Element::kF32 : pass_.y.element);
    }

    void finish(const WorkTile& item, int pair, int64_t panel, int panels, float* main_sums, float* gate_sums) {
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

        float* values = scale_and_bias(pass_.main, main_sums);
        const float* gate = pass_.is_gated() ? scale_and_bias(pass_.gate, gate_sums) : nullptr;
        if (gate != nullptr || pass_.activation.function != Activation::kIdentity) {
            kernels_.activate(pass_.activation, gate, count, values);
        }

        if (next_inputs_ != nullptr) {
            next_inputs_->write(kernels_, item.first_pair + pair, column, values, count, kActivatedOutliers);
        } else if (pass_.combiner != nullptr) {
            kernels_.store(values, count, Element::kF32, outputs_[pair]);
        } else {
            if (pass_.beta != 0) kernels_.add(pass_.beta, outputs_[pair], pass_.y.element, count, values);
            kernels_.store(values, count, pass_.y.element, outputs_[pair]);
        }
    }

    const Kernels& kernels_;
    const Phase& phase_;
    const Pass& pass_;
    bool has_worked_ = phase_.first > 0;
    int32_t positions_[kTallBatchTokens];
    TokenBatch batch_, gate_batch_;
    std::byte* outputs_[kTallBatchTokens];
    const Inputs* next_inputs_ = nullptr;
};

// Returns how many tiles it ran.
int64_t run_phase(const Kernels& kernels, const Phase& phase, Ticket& ticket) {
    Worker worker(kernels, phase);
    int64_t count = 0;
    for (; ticket.index() < phase.end; ticket.advance(), ++count) worker.run(ticket);
    return count;
}

}  // namespace

void run_pass(const Kernels& kernels, const Pass& pass, const Team& team, Scheduler::Run* room) {
    const Phase only(pass, team, room, 0);
    Counter queue;
    team.run(only.end, [&] {
        Ticket ticket(queue);
        run_phase(kernels, only, ticket);
    });
}

void run_passes(const Kernels& kernels, const Pass& first, const Pass& second, const Team& team, Scheduler::Run* room) {
    Phase early(first, team, room, 0);
    const Phase late(second, team, room + first.pairs.experts, early.end);
    early.next = &late;
    Counter queue, finished;
    team.run(std::max(early.scheduler.size(), late.scheduler.size()), [&] {
        Ticket ticket(queue);
        finished.value.fetch_add(run_phase(kernels, early, ticket), std::memory_order_release);
        if (ticket.index() >= late.end) return;
        const auto is_ready = [&] { return finished.value.load(std::memory_order_acquire) == early.end; };
        const WorkTile tile = late.scheduler[ticket.index() - late.first];
        for (int panel = 0; panel < tile.panels && !is_ready(); ++panel)
            fetch_panel(read_first(second, tile.expert, tile.first_panel + panel));
        for (Spinner spinner; !is_ready();) spinner.pause();
        run_phase(kernels, late, ticket);
    });
}

}  // namespace moeblas::impl::cpu
