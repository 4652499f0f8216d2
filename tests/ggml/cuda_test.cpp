// The plug-in inside ggml's CUDA back end, or inside the stand-in for it, against ggml's CPU back end.
#include "graphs.hpp"

namespace moeblas::test {
namespace {

constexpr double kRounding = 2e-2;

class OnCard : public testing::Test {
protected:
    void SetUp() override {
        setenv("MOEBLAS_GGML_CUDA", "1", 1);
        plugin();
        card = ggml_backend_dev_by_name("CUDA0");
        if (card == nullptr) GTEST_SKIP() << "this ggml has no CUDA device";
        ASSERT_NE(packing_type(card), nullptr);
        host.reset(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    }

    // What the plug-in says of a back end in which `work` runs.
    std::string log_of(const std::function<void(const Backends&)>& work) const {
        ggml_backend_ptr backend(ggml_backend_dev_init(card, nullptr));
        testing::internal::CaptureStderr();
        work({backend.get(), host.get()});
        backend.reset();
        return testing::internal::GetCapturedStderr();
    }

    void expect_as_host(const Compute& compute, Calls experts, Calls dense, double tolerance = kRounding) const {
        std::vector<float> values;
        const std::string log = log_of([&](const Backends& backends) { values = compute(backends); });
        EXPECT_TRUE(log.ends_with(line_for(experts, dense))) << log;
        EXPECT_LT(relative_error(values, compute({host.get()})), tolerance);
    }
    void expect_as_host(BlockCase c, Calls experts, double tolerance = kRounding) const {
        if (c.type == MOEBLAS_F32) c.type = MOEBLAS_Q8_0;
        expect_as_host([&](const Backends& backends) { return compute(c, backends); }, experts, {}, tolerance);
    }
    void expect_as_host(Calls dense, const std::function<ggml_tensor*(const Dense&)>& build) const {
        expect_as_host(dense_graph([&](const Dense& d) { return std::vector{build(d)}; }), {}, dense);
    }

    ggml_backend_dev_t card = nullptr;
    ggml_backend_ptr host;
};

TEST_F(OnCard, BlocksAreOneCall) {
    for (const BlockCase& c : std::vector<BlockCase>{{.tokens = 1},
                                                     {.type = MOEBLAS_Q4_0, .tokens = 200},
                                                     {.type = MOEBLAS_BF16},
                                                     {.merged = true, .biases = true},
                                                     {.slots = 1},
                                                     {.slots = 1, .residual = true},
                                                     {.residual = true},
                                                     {.scales = true, .rescaled = true},
                                                     {.biases = true, .absent_ids = true}}) {
        expect_as_host(c, {1, 0});
    }
}

// Most of the difference is ggml's: for blocks of 256 it rounds activations more coarsely.
TEST_F(OnCard, EveryTypeOfGguf) {
    for (const moeblas_type_info& type : weight_types()) {
        if (type.type >= static_cast<int>(GGML_TYPE_COUNT)) continue;
        SCOPED_TRACE(type.name);
        expect_as_host({.type = type.type, .hidden = 256, .width = 256}, {1, 0}, 3e-2);
    }
}

TEST_F(OnCard, OtherBlocksAreSingleProducts) {
    expect_as_host({.activate = ggml_geglu_quick_split}, {0, 3});
    expect_as_host({.merged = true, .biases = true, .inner_is_output = true}, {0, 2});
    // With no biases: for an id of -1, ggml's own ADD_ID on CUDA reads in front of them.
    expect_as_host({.inner_is_output = true, .absent_ids = true}, {0, 3});
}

TEST_F(OnCard, DenseProductsTakeInASum) {
    const auto row = [](const Dense& d, int64_t width) { return d.matrix(1, width, GGML_TYPE_F32); };
    expect_as_host({0, 1}, [&](const Dense& d) { return ggml_add(d.ctx, d.times(d.x, 40), row(d, 40)); });
    expect_as_host({0, 1}, [&](const Dense& d) { return ggml_add(d.ctx, d.times(d.x, 40), row(d, 20)); });
    expect_as_host({0, 1}, [](const Dense& d) { return ggml_add(d.ctx, d.x, d.times(d.x, 256)); });
    expect_as_host({1, 0}, [](const Dense& d) { return ggml_add(d.ctx, d.x, d.times(d.inner(), 256)); });
    expect_as_host({1, 0}, [&](const Dense& d) { return ggml_add(d.ctx, d.times(d.inner(), 256), row(d, 256)); });
    expect_as_host({1, 0}, [](const Dense& d) {
        ggml_tensor* twice = d.times(d.inner(), 256);
        return ggml_mul(d.ctx, ggml_add(d.ctx, twice, d.x), twice);
    });
}

// Each is used before the next is named, as attention's are.
TEST_F(OnCard, ProductsOfOneInputRunTogether) {
    const auto three = [](const Dense& d) {
        ggml_tensor* q = ggml_rms_norm(d.ctx, d.times(d.x, 256), 1e-6F);
        ggml_tensor* k = ggml_add(d.ctx, d.times(d.x, 256), d.matrix(1, 256, GGML_TYPE_F32));
        return ggml_mul(d.ctx, ggml_mul(d.ctx, q, ggml_scale(d.ctx, k, 2)), d.times(d.x, 256));
    };
    expect_as_host({0, 3}, three);
    expect_as_host({0, 2}, [](const Dense& d) {
        const Dense copy{d.ctx, d.weights, ggml_scale(d.ctx, d.x, 1)};
        ggml_tensor* before = ggml_add(d.ctx, ggml_sqr(d.ctx, copy.times(copy.x, 256)),
                                       ggml_reshape(d.ctx, ggml_scale_inplace(d.ctx, copy.x, 3), copy.x));
        return ggml_mul(d.ctx, before, copy.times(copy.x, 256));
    });
}

struct RouterCase {
    enum Scores { kSoftmax, kSigmoid, kSoftplus, kLogits } scores = kSoftmax;
    bool biased = false, renormalized = true, shows_scores = false;
    float scale = 1;
    int groups = 1, groups_used = 1, ranked_by = 2;
};

ggml_tensor* mask_groups(ggml_context* ctx, ggml_tensor* scores, const RouterCase& c) {
    const int64_t members = scores->ne[0] / c.groups, tokens = scores->ne[1];
    ggml_tensor* grouped = ggml_reshape_3d(ctx, scores, members, c.groups, tokens);
    ggml_tensor* best = ggml_get_rows(ctx, ggml_reshape_4d(ctx, grouped, 1, members, c.groups, tokens),
                                      ggml_argsort_top_k(ctx, grouped, c.ranked_by));
    best = ggml_sum_rows(ctx, ggml_reshape_3d(ctx, best, c.ranked_by, c.groups, tokens));
    best = ggml_argsort_top_k(ctx, ggml_reshape_2d(ctx, best, c.groups, tokens), c.groups_used);
    ggml_tensor* masked =
        ggml_set_rows(ctx, ggml_fill(ctx, grouped, -INFINITY), ggml_get_rows(ctx, grouped, best), best);
    return ggml_reshape_2d(ctx, masked, scores->ne[0], tokens);
}

// As llama.cpp builds it. The result has each chosen expert's number and its weight.
ggml_tensor* route(const Dense& d, const RouterCase& c) {
    constexpr int kExperts = 24, kUsed = 4, kTokens = 12;
    ggml_context* ctx = d.ctx;
    const auto floats = [&](int64_t rows, int64_t columns) { return d.matrix(rows, columns, GGML_TYPE_F32); };
    ggml_tensor* scores = ggml_mul_mat(ctx, floats(kExperts, 256), ggml_reshape_2d(ctx, d.x, 256, kTokens));
    if (c.biased) scores = ggml_add(ctx, scores, floats(1, kExperts));
    if (c.scores == RouterCase::kSoftmax) scores = ggml_soft_max(ctx, scores);
    if (c.scores == RouterCase::kSigmoid) scores = ggml_sigmoid(ctx, scores);
    if (c.scores == RouterCase::kSoftplus) scores = ggml_sqrt(ctx, ggml_softplus(ctx, scores));
    if (c.shows_scores) ggml_set_output(scores);
    const bool selects_with_bias = c.biased && c.scores != RouterCase::kLogits;
    ggml_tensor* ranks = selects_with_bias ? ggml_add(ctx, scores, floats(1, kExperts)) : scores;
    ggml_tensor* ids = ggml_argsort_top_k(ctx, c.groups > 1 ? mask_groups(ctx, ranks, c) : ranks, kUsed);
    ggml_tensor* weights = ggml_get_rows(ctx, ggml_reshape_3d(ctx, scores, 1, kExperts, kTokens), ids);
    if (c.renormalized) {
        weights = ggml_reshape_2d(ctx, weights, kUsed, kTokens);
        weights = c.scores == RouterCase::kLogits
                      ? ggml_soft_max(ctx, weights)
                      : ggml_div(ctx, weights, ggml_clamp(ctx, ggml_sum_rows(ctx, weights), 0x1p-14F, INFINITY));
        weights = ggml_reshape_3d(ctx, weights, 1, kUsed, kTokens);
    }
    if (c.scale != 1) weights = ggml_scale(ctx, weights, c.scale);
    ggml_tensor* marks =
        ggml_repeat_4d(ctx, ggml_reshape_2d(ctx, floats(1, kExperts), 1, kExperts), 1, kExperts, kTokens, 1);
    ggml_tensor* both = ggml_concat(ctx, weights, ggml_get_rows(ctx, marks, ids), 0);
    // A graph with no packed weights is ggml's altogether.
    return ggml_concat(ctx, ggml_reshape_1d(ctx, both, ggml_nelements(both)),
                       ggml_scale(ctx, ggml_reshape_1d(ctx, d.times(d.x, 1), kTokens), 0), 0);
}

TEST_F(OnCard, RoutersAreOneCall) {
    for (const RouterCase& c :
         std::vector<RouterCase>{{},
                                 {.renormalized = false, .scale = 3},
                                 {.scores = RouterCase::kSigmoid, .biased = true, .scale = 2.5},
                                 {.scores = RouterCase::kLogits, .biased = true},
                                 {.scores = RouterCase::kSoftplus, .biased = true},
                                 {.groups = 4},
                                 {.groups = 3, .groups_used = 3},
                                 {.scores = RouterCase::kSigmoid, .biased = true, .groups = 8, .groups_used = 2},
                                 {.groups = 4, .ranked_by = 3},
                                 {.shows_scores = true},
                                 {.scores = RouterCase::kLogits, .renormalized = false}}) {
        const Compute routed = dense_graph([&](const Dense& d) { return std::vector{route(d, c)}; });
        std::vector<float> values;
        const std::string log = log_of([&](const Backends& backends) { values = routed(backends); });
        const bool is_taken =
            !c.shows_scores && c.ranked_by == 2 && (c.renormalized || c.scores != RouterCase::kLogits);
        EXPECT_EQ(log.find("ran 1 routers") != std::string::npos, is_taken) << log;
        // ggml's own product of floats may round them to TF32.
        EXPECT_LT(relative_error(values, routed({host.get()})), is_taken ? 1e-5 : kRounding);
    }
}

TEST_F(OnCard, OtherUsesOfPackedWeightsSeeTheirBytes) {
    expect_as_host({}, [](const Dense& d) {
        ggml_tensor* whole = d.matrix(40);
        return ggml_mul_mat(d.ctx, ggml_view_2d(d.ctx, whole, 256, 9, whole->nb[1], 5 * whole->nb[1]), d.x);
    });
    expect_as_host({}, [](const Dense& d) { return d.times(ggml_permute(d.ctx, d.x, 0, 2, 1, 3), 40); });
}

// Without the scheduler, nothing keeps the output apart from the inputs.
TEST_F(OnCard, AnOutputMayLieAcrossItsInput) {
    const Compute overlapping = [](const Backends& backends) {
        const ggml_context_ptr weights = make_context();
        const ggml_context_ptr nodes = make_context();
        ggml_tensor* both = ggml_new_tensor_2d(nodes.get(), GGML_TYPE_F32, 256, 7);
        const Dense d{nodes.get(), weights.get(), ggml_view_2d(nodes.get(), both, 256, 6, both->nb[1], 0)};
        ggml_tensor* y = d.times(d.inner(), 256);
        ggml_cgraph* graph = ggml_new_graph(d.ctx);
        ggml_build_forward_expand(graph, y);
        Random random;
        const auto held = load_weights(d.weights, backends.front(), random);
        const ggml_backend_buffer_ptr activations(ggml_backend_alloc_ctx_tensors(d.ctx, backends.front()));
        y->data = static_cast<float*>(both->data) + 256;
        write(both, gaussian(random, ggml_nelements(both)));
        EXPECT_EQ(ggml_backend_graph_compute(backends.front(), graph), GGML_STATUS_SUCCESS);
        return read<float>(y);
    };
    expect_as_host(overlapping, {}, {1, 0});
}

// A dense block between two of ggml's steps, built anew in the same memory for each batch, as llama.cpp does.
class Model {
public:
    explicit Model(Backends backends)
        : scheduler_(ggml_backend_sched_new(backends.data(), nullptr, static_cast<int>(backends.size()),
                                            GGML_DEFAULT_GRAPH_SIZE, false, true)) {
        const Dense d{nullptr, weights_.get()};
        matrices_ = {d.matrix(96), d.matrix(96), d.matrix(256, 96)};
        held_ = load_weights(weights_.get(), backends.front(), random_);
    }

    void build(int64_t tokens) {
        ggml_backend_sched_reset(scheduler_.get());
        ggml_context* ctx = nodes_.get();
        ggml_reset(ctx);
        ggml_set_input(x_ = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 256, tokens));
        ggml_tensor* x = ggml_rms_norm(ctx, x_, 1e-6F);
        ggml_tensor* inner =
            ggml_swiglu_split(ctx, ggml_mul_mat(ctx, matrices_[0], x), ggml_mul_mat(ctx, matrices_[1], x));
        ggml_set_output(y_ = ggml_scale(ctx, ggml_mul_mat(ctx, matrices_[2], inner), 2));
        graph_ = ggml_new_graph(ctx);
        ggml_build_forward_expand(graph_, y_);
        ASSERT_TRUE(ggml_backend_sched_alloc_graph(scheduler_.get(), graph_));
    }

    // With another input each time.
    void run(int times) {
        for (int run = 0; run < times; ++run) {
            write(x_, gaussian(random_, ggml_nelements(x_)));
            ASSERT_EQ(ggml_backend_sched_graph_compute(scheduler_.get(), graph_), GGML_STATUS_SUCCESS);
            outputs.push_back(read<float>(y_));
        }
    }

    void change_weights() { write(matrices_[0], Tensor(MOEBLAS_Q8_0, 1, 96, 256).randomize(random_).bytes); }

    std::vector<std::vector<float>> outputs;

private:
    Random random_;
    ggml_context_ptr weights_ = make_context(), nodes_ = make_context();
    ggml_backend_buffer_ptr held_;
    ggml_backend_sched_ptr scheduler_;
    std::array<ggml_tensor*, 3> matrices_{};
    ggml_tensor *x_ = nullptr, *y_ = nullptr;
    ggml_cgraph* graph_ = nullptr;
};

class Replays : public OnCard {
protected:
    void expect(int captures, int launches, const std::function<void(Model&)>& use) const {
        const auto outputs_on = [&](const Backends& backends) {
            Model model(backends);
            // The largest batch, once for ggml's buffers and ours to grow, and once for that to be noticed.
            model.build(150);
            model.run(2);
            use(model);
            return model.outputs;
        };
        std::vector<std::vector<float>> outputs;
        const std::string log = log_of([&](const Backends& backends) { outputs = outputs_on(backends); });
        const std::string line =
            "captured " + std::to_string(captures) + " graphs and launched them " + std::to_string(launches) + " times";
        EXPECT_NE(log.find(line), std::string::npos) << log;
        for (size_t run = 0; const std::vector<float>& expected : outputs_on({host.get()}))
            EXPECT_LT(relative_error(outputs.at(run++), expected), kRounding) << "run " << run;
    }
};

TEST_F(Replays, ASmallBatchIsCapturedOnItsSecondRun) {
    expect(1, 4, [](Model& model) { model.build(1), model.run(5); });
    expect(0, 0, [](Model& model) { model.build(129), model.run(5); });
}

TEST_F(Replays, BatchesThatTakeTurnsKeepTheirGraphs) {
    expect(2, 6, [](Model& model) {
        for (const int64_t tokens : {1, 5, 1, 5, 1, 5, 1, 5}) model.build(tokens), model.run(1);
    });
}

TEST_F(Replays, NoneOutlivesItsWorkspaceOrItsWeights) {
    expect(2, 4, [](Model& model) {
        model.build(2), model.run(3);
        model.build(900), model.run(1);
        model.build(2), model.run(3);
    });
    expect(2, 4, [](Model& model) { model.build(2), model.run(3), model.change_weights(), model.run(3); });
}

// As llama.cpp asks, with ggml's own type first.
TEST_F(OnCard, OnlyWeightsThatArePackedAreTurnedAwayFromGgmlsType) {
    const auto stock_takes = [&](ggml_type type, int64_t experts, bool estimating = false) {
        const ggml_context_ptr context = make_context();
        ggml_context* ctx = context.get();
        ggml_tensor* weights = ggml_new_tensor_3d(ctx, type, 256, 64, experts);
        ggml_tensor* x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 256, 1, 8);
        ggml_tensor* product = experts == 1
                                   ? ggml_mul_mat(ctx, weights, x)
                                   : ggml_mul_mat_id(ctx, weights, x, ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 2, 8));
        const auto is_taken_in = [&](ggml_backend_buffer_type_t buffer_type) {
            const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(buffer_type, 0));
            if (estimating) ggml_backend_buffer_set_usage(empty.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
            weights->buffer = empty.get();
            return ggml_backend_dev_supports_op(card, product);
        };
        EXPECT_TRUE(is_taken_in(packing_type(card)));
        return is_taken_in(ggml_backend_dev_buffer_type(card));
    };
    EXPECT_FALSE(stock_takes(GGML_TYPE_Q4_K, 1));
    EXPECT_FALSE(stock_takes(GGML_TYPE_Q4_K, 4));
    EXPECT_FALSE(stock_takes(GGML_TYPE_BF16, 4));
    EXPECT_TRUE(stock_takes(GGML_TYPE_BF16, 1));
    EXPECT_TRUE(stock_takes(GGML_TYPE_F32, 4));
    EXPECT_TRUE(stock_takes(GGML_TYPE_Q4_K, 4, true));
}

TEST_F(OnCard, BuffersReturnWhatWasWritten) {
    const ggml_context_ptr context = make_context();
    const std::vector<ggml_tensor*> tensors = {
        ggml_new_tensor_3d(context.get(), GGML_TYPE_Q4_K, 256, 10, 3),
        ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, 100, 3),
        ggml_set_name(ggml_new_tensor_3d(context.get(), GGML_TYPE_Q5_0, 64, 10, 3), "ffn_gate_up_exps"),
        ggml_new_tensor_3d(context.get(), GGML_TYPE_I16, 256, 10, 3),
    };
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors_from_buft(context.get(), packing_type(card)));
    Random random;
    std::vector<std::vector<uint8_t>> written;
    for (ggml_tensor* tensor : tensors) {
        auto& bytes = written.emplace_back(ggml_nbytes(tensor));
        std::ranges::generate(bytes, std::ref(random));
        write(tensor, bytes);
        ggml_backend_tensor_set(tensor, &bytes[700], 7, 50);
        std::copy_n(&bytes[700], 50, &bytes[7]);
        ggml_backend_tensor_memset(tensor, 3, 100, 20);
        std::fill_n(&bytes[100], 20, 3);
    }
    for (size_t index = 0; index < tensors.size(); ++index)
        EXPECT_TRUE(read<uint8_t>(tensors[index]) == written[index]);
    ggml_backend_buffer_clear(buffer.get(), 9);
    for (const ggml_tensor* tensor : tensors)
        EXPECT_TRUE(read<uint8_t>(tensor) == std::vector<uint8_t>(ggml_nbytes(tensor), 9));
}

}  // namespace
}  // namespace moeblas::test
