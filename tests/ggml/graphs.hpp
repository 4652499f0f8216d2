// Graphs as llama.cpp builds them, to be run on any of ggml's back ends.
#pragma once

#include <ggml-cpp.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <sstream>

#include "support/data.hpp"

namespace moeblas::test {

inline ggml_backend_dev_t plugin() {
    static ggml_backend_reg_t registry = [] {
        setenv("MOEBLAS_GGML_VERBOSE", "1", 1);
        setenv("MOEBLAS_GGML_MODE", "auto", 1);
        setenv("GGML_VK_VISIBLE_DEVICES", "", 1);
        ggml_backend_load_all();
        return ggml_backend_load(PLUGIN);
    }();
    if (registry == nullptr) throw std::runtime_error("ggml did not load the plug-in");
    return ggml_backend_reg_dev_get(registry, 0);
}

inline ggml_context_ptr make_context() { return ggml_context_ptr(ggml_init({1 << 22, nullptr, true})); }

void write(ggml_tensor* tensor, const auto& values) {
    ggml_backend_tensor_set(tensor, values.data(), 0, ggml_nbytes(tensor));
}

template <class T>
std::vector<T> read(const ggml_tensor* tensor) {
    std::vector<T> values(ggml_nbytes(tensor) / sizeof(T));
    ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
    return values;
}

using Activate = std::function<ggml_tensor*(ggml_context*, ggml_tensor* gate, ggml_tensor* up)>;

struct BlockCase {
    Activate activate = ggml_swiglu_split;
    moeblas_type type = MOEBLAS_F32;
    int64_t tokens = 5, experts = 6, slots = 3, summed = slots, hidden = 64, width = 96;
    bool merged = false, biases = false, weight_on_input = false;
    bool inner_used_again = false, inner_is_output = false;
    bool absent_ids = false, borrowed = false, residual = false, scales = false, rescaled = false;
    std::function<void(ggml_tensor*)> on_product = [](ggml_tensor*) {};
};

// The last back end is the host's CPU. If there is another, it is the plug-in's, or a card's.
using Backends = std::vector<ggml_backend_t>;
using Compute = std::function<std::vector<float>(const Backends&)>;

inline bool is_card(ggml_backend_t backend) {
    return ggml_backend_dev_type(ggml_backend_get_device(backend)) == GGML_BACKEND_DEVICE_TYPE_GPU;
}

// Null if the plug-in offers none.
inline ggml_backend_buffer_type_t packing_type(ggml_backend_dev_t card) {
    const auto offered = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(card), "ggml_backend_dev_get_extra_bufts"));
    return offered != nullptr ? *offered(card) : nullptr;
}

// The bytes come from a shared mapping, as a model's do. A buffer as large as memory borrows them.
inline ggml_backend_buffer_ptr load_weights(ggml_context* context, ggml_backend_t backend, Random& random,
                                            bool borrowed = false) {
    ggml_backend_dev_t device = ggml_backend_dev_by_name(ggml_backend_name(backend));
    ggml_backend_buffer_type_t type = is_card(backend) ? packing_type(device) : ggml_backend_dev_buffer_type(device);
    const bool huge = borrowed && !ggml_backend_buft_is_host(type);
    ggml_backend_buffer_ptr buffer(
        ggml_backend_buft_alloc_buffer(type, huge ? sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) : 1 << 26));
    ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_tallocr places = ggml_tallocr_new(buffer.get());
    for (ggml_tensor* t = ggml_get_first_tensor(context); t != nullptr; t = ggml_get_next_tensor(context, t)) {
        ggml_tallocr_alloc(&places, t);
        const size_t bytes = ggml_nbytes(t);
        void* file = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        std::memcpy(file, Tensor(t->type, t->ne[2], t->ne[1], t->ne[0]).randomize(random).bytes.data(), bytes);
        ggml_backend_tensor_set(t, file, 0, bytes);
        munmap(file, bytes);
    }
    return buffer;
}

inline std::vector<float> schedule(ggml_context* ctx, const std::vector<ggml_tensor*>& outputs, Backends backends,
                                   const std::function<void()>& write_inputs) {
    ggml_cgraph* graph = ggml_new_graph(ctx);
    for (ggml_tensor* output : outputs) {
        ggml_set_output(output);
        ggml_build_forward_expand(graph, output);
    }
    const ggml_backend_sched_ptr scheduler(ggml_backend_sched_new(
        backends.data(), nullptr, static_cast<int>(backends.size()), GGML_DEFAULT_GRAPH_SIZE, false, true));
    EXPECT_TRUE(ggml_backend_sched_alloc_graph(scheduler.get(), graph));
    // What a step fails to write then shows.
    ggml_backend_buffer_clear(outputs[0]->buffer, 0x40);
    write_inputs();
    EXPECT_EQ(ggml_backend_sched_graph_compute(scheduler.get(), graph), GGML_STATUS_SUCCESS);

    std::vector<float> values;
    for (const ggml_tensor* output : outputs) std::ranges::copy(read<float>(output), std::back_inserter(values));
    return values;
}

// Builds the block as llama.cpp does, and returns what the graph outputs.
inline std::vector<float> compute(const BlockCase& c, const Backends& backends) {
    const ggml_context_ptr stacks = make_context();
    const ggml_context_ptr others = make_context();
    const ggml_context_ptr nodes = make_context();
    ggml_context* ctx = nodes.get();
    const auto input = [&](ggml_type type, int64_t first, int64_t second, int64_t third) {
        ggml_tensor* tensor = ggml_new_tensor_3d(ctx, type, first, second, third);
        ggml_set_input(tensor);
        return tensor;
    };
    ggml_tensor* states = input(GGML_TYPE_F32, c.hidden, 1, c.tokens);
    ggml_tensor* ranking = input(GGML_TYPE_I32, c.experts, c.tokens, 1);
    ggml_tensor* weights = input(GGML_TYPE_F32, 1, c.slots, c.tokens);
    ggml_tensor* ids = ggml_view_2d(ctx, ranking, c.slots, c.tokens, ranking->nb[1], 0);
    const auto product = [&](const char* name, int64_t rows, ggml_tensor* x) {
        ggml_tensor* stack = ggml_set_name(
            ggml_new_tensor_3d(stacks.get(), static_cast<ggml_type>(c.type), x->ne[0], rows, c.experts), name);
        ggml_tensor* bias = ggml_new_tensor_2d(others.get(), GGML_TYPE_F32, rows, c.experts);
        ggml_tensor* factor = nullptr;
        if (c.rescaled && x->ne[1] > 1) {
            const auto width = static_cast<int>(x->ne[0]);
            factor = ggml_pool_1d(ctx, ggml_abs(ctx, x), GGML_OP_POOL_MAX, width, width, 0);
            factor = ggml_ceil(ctx, ggml_log(ctx, ggml_scale(ctx, factor, 8)));
            factor = ggml_exp(ctx, ggml_scale(ctx, ggml_clamp(ctx, factor, 0, 127), std::log(2.0F)));
        }
        ggml_tensor* y = ggml_mul_mat_id(ctx, stack, factor != nullptr ? ggml_div(ctx, x, factor) : x, ids);
        c.on_product(y);
        if (c.scales) {
            ggml_tensor* scales = ggml_new_tensor_1d(stacks.get(), GGML_TYPE_F32, c.experts);
            scales = ggml_repeat_4d(ctx, ggml_reshape_3d(ctx, scales, 1, c.experts, 1), 1, c.experts, c.tokens, 1);
            y = ggml_mul(ctx, y, ggml_get_rows(ctx, scales, ids));
        }
        if (factor != nullptr) y = ggml_mul(ctx, y, factor);
        return c.biases ? ggml_add_id(ctx, y, bias, ids) : y;
    };

    ggml_tensor* x = c.weight_on_input
                         ? ggml_mul(ctx, ggml_repeat_4d(ctx, states, c.hidden, c.slots, c.tokens, 1), weights)
                         : ggml_scale(ctx, states, 1);
    ggml_tensor* both = c.merged ? product("ffn_gate_up_exps", 2 * c.width, x) : nullptr;
    const auto half = [&](int64_t index) {
        return c.merged
                   ? ggml_view_3d(ctx, both, c.width, c.slots, c.tokens, both->nb[1], both->nb[2], index * c.width * 4)
                   : product("ffn_exps", c.width, x);
    };
    ggml_tensor* gate = half(0);
    ggml_tensor* inner = c.activate(ctx, gate, half(1));
    ggml_tensor* all = product("ffn_down_exps", c.hidden, inner);
    if (!c.weight_on_input) all = ggml_mul(ctx, all, weights);
    const auto slot = [&](int64_t index) {
        return ggml_view_2d(ctx, all, c.hidden, c.tokens, all->nb[2], index * all->nb[1]);
    };
    ggml_tensor* sum = c.summed == 1 ? ggml_cont(ctx, slot(0)) : slot(0);
    for (int64_t index = 1; index < c.summed; ++index) sum = ggml_add(ctx, sum, slot(index));

    if (c.residual) sum = ggml_add(ctx, sum, ggml_reshape_2d(ctx, x, c.hidden, c.tokens));

    std::vector<ggml_tensor*> outputs = {ggml_scale(ctx, sum, 1)};
    if (c.inner_used_again) outputs.push_back(ggml_scale(ctx, inner, 1));
    if (c.inner_is_output) outputs.push_back(inner);

    Random random;
    const auto held_stacks = load_weights(stacks.get(), backends.front(), random, c.borrowed);
    const auto held_others =
        load_weights(others.get(), is_card(backends.front()) ? backends.front() : backends.back(), random);
    return schedule(ctx, outputs, backends, [&] {
        std::vector<int32_t> order(c.experts * c.tokens);
        for (auto row = order.begin(); row != order.end(); row += c.experts) {
            std::iota(row, row + c.experts, c.absent_ids ? -1 : 0);
            std::shuffle(row, row + c.experts, random);
        }
        if (c.absent_ids) std::fill_n(order.begin(), c.experts, -1);
        write(ranking, order);
        write(states, gaussian(random, c.hidden * c.tokens));
        write(weights, routing_weights(random, c.slots * c.tokens));
    });
}

inline double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
        error = std::hypot(error, actual[i] - expected[i]);
        norm = std::hypot(norm, expected[i]);
    }
    return error / norm;
}

struct Calls {
    int blocks = 0, products = 0;
};

inline std::string line_for(Calls experts, Calls dense) {
    std::ostringstream line;
    line << "ran " << experts.blocks << " fused blocks and " << experts.products << " single products of experts, and "
         << dense.blocks << " and " << dense.products << " of dense weights\n";
    return line.str();
}

// A graph of dense weights. Its input is [256, 6, 2].
struct Dense {
    ggml_context *ctx, *weights;
    ggml_tensor* x;

    ggml_tensor* matrix(int64_t rows, int64_t columns = 256, ggml_type type = GGML_TYPE_Q8_0) const {
        return ggml_new_tensor_2d(weights, type, columns, rows);
    }
    ggml_tensor* times(ggml_tensor* input, int64_t rows, ggml_type type = GGML_TYPE_Q8_0) const {
        return ggml_mul_mat(ctx, matrix(rows, input->ne[0], type), input);
    }
    ggml_tensor* inner(const Activate& activate = ggml_swiglu_split) const {
        ggml_tensor* gate = times(x, 96);
        return activate(ctx, gate, times(x, 96));
    }
};

inline Compute dense_graph(const std::function<std::vector<ggml_tensor*>(const Dense&)>& build) {
    return [=](const Backends& backends) {
        const ggml_context_ptr weights = make_context();
        const ggml_context_ptr nodes = make_context();
        ggml_tensor* states = ggml_new_tensor_3d(nodes.get(), GGML_TYPE_F32, 256, 6, 2);
        ggml_set_input(states);
        const auto outputs = build({nodes.get(), weights.get(), ggml_scale(nodes.get(), states, 1)});
        Random random;
        const auto held = load_weights(weights.get(), backends.front(), random);
        return schedule(nodes.get(), outputs, backends,
                        [&] { write(states, gaussian(random, ggml_nelements(states))); });
    };
}

}  // namespace moeblas::test
