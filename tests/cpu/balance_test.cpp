// Replays the scheduler's own work lists on simulated threads, and prints the table of docs/benchmarks/cpu.md.
// It models the cutting and handing out of work, and nothing of memory, caches or barriers.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <queue>
#include <random>

#include "cpu/gemm/scheduler.hpp"
#include "cpu/pack/panel.hpp"

namespace moeblas::impl::cpu {
namespace {

struct Model {
    const char* name;
    int32_t experts, top_k;
    int64_t hidden, width;
};

// Distinct experts for each token, drawn uniformly or from a Zipf law.
std::vector<int32_t> draw_offsets(const Model& model, int tokens, bool skewed) {
    std::mt19937 random(tokens);
    std::vector<double> odds(model.experts, 1);
    for (int32_t expert = 0; skewed && expert < model.experts; ++expert) odds[expert] = 1.0 / (expert + 1);
    std::shuffle(odds.begin(), odds.end(), random);
    std::discrete_distribution<int32_t> draw(odds.begin(), odds.end());
    std::vector<int32_t> offsets(model.experts + 1), last_token(model.experts, -1);
    for (int token = 0; token < tokens; ++token) {
        for (int32_t slot = 0; slot < model.top_k;) {
            const int32_t expert = draw(random);
            if (std::exchange(last_token[expert], token) != token) ++offsets[expert + 1], ++slot;
        }
    }
    std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
    return offsets;
}

class Simulation {
public:
    // With `uneven`, every other thread runs at half speed.
    Simulation(int threads, bool uneven) : speeds_(threads, 1) {
        for (int thread = 1; uneven && thread < threads; thread += 2) speeds_[thread] = 0.5;
    }

    // Takes items as run_pass does. Returns how many panels of how many pairs were handed out.
    int64_t run_pass(const Scheduler& scheduler, int64_t columns) {
        using Free = std::tuple<double, int, int64_t>;  // when, which thread, and the item that it already holds
        std::priority_queue<Free, std::vector<Free>, std::greater<>> free;
        for (int thread = 0; thread < std::ssize(speeds_); ++thread) free.emplace(elapsed_, thread, -1);
        int64_t counter = 0, covered = 0;
        while (!free.empty()) {
            const auto [now, thread, held] = free.top();
            free.pop();
            elapsed_ = now;
            const int64_t index = held >= 0 ? held : counter++;
            if (index >= scheduler.size()) continue;
            const WorkTile item = scheduler[index];
            const auto cost = static_cast<double>(Scheduler::panel_cost(item.pairs) * item.panels * columns);
            work_ += cost;
            covered += int64_t{item.pairs} * item.panels;
            free.emplace(now + cost / speeds_[thread], thread, scheduler.may_look_ahead(index) ? counter++ : -1);
        }
        return covered;
    }

    // The time with a perfect split, over the time taken.
    double balance() const { return work_ / std::accumulate(speeds_.begin(), speeds_.end(), 0.0) / elapsed_; }

private:
    std::vector<double> speeds_;
    double elapsed_ = 0, work_ = 0;
};

double simulate_layer(const Model& model, const std::vector<int32_t>& offsets, int threads, bool uneven) {
    Simulation simulation(threads, uneven);
    std::vector<Scheduler::Run> room(model.experts);
    for (const bool down : {false, true}) {
        const int64_t panels = (down ? model.hidden : model.width) / kPanelRows;
        const Scheduler scheduler(offsets.data(), model.experts, panels, down, threads, room.data());
        EXPECT_EQ(simulation.run_pass(scheduler, down ? model.width : 2 * model.hidden), offsets.back() * panels);
    }
    return simulation.balance();
}

TEST(Balance, Simulated) {
    fmt::print("| Threads | 8 | 16 | 32 | 64 | 128 | 192 |\n| --- | --- | --- | --- | --- | --- | --- |\n");
    for (const Model& model : {Model{"qwen3-30b-a3b", 128, 8, 2048, 768}, Model{"mixtral-8x7b", 8, 2, 4096, 14336},
                               Model{"deepseek-v3", 256, 8, 7168, 2048}}) {
        for (const auto& [tokens, skewed] : {std::pair{1, false}, {8, false}, {512, false}, {512, true}}) {
            const std::vector<int32_t> offsets = draw_offsets(model, tokens, skewed);
            fmt::print("| {}, T = {}{} |", model.name, tokens, skewed ? ", skewed" : "");
            for (const int threads : {8, 16, 32, 64, 128, 192}) {
                const double even = simulate_layer(model, offsets, threads, false);
                const double uneven = simulate_layer(model, offsets, threads, true);
                fmt::print(" {:.0f} / {:.0f} |", 100 * even, 100 * uneven);
                EXPECT_GT(even, threads <= 64 ? 0.9 : 0.75);
                // An equal split would leave the fast threads waiting, at 0.67.
                EXPECT_GT(uneven, threads <= 64 ? 0.8 : 0.66);
            }
            fmt::print("\n");
        }
    }
}

}  // namespace
}  // namespace moeblas::impl::cpu
