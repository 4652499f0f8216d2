// The plug-in under ggml's own scheduler, on every shape of block and product, against ggml's CPU back end.
#include "graphs.hpp"

#include <sys/resource.h>

#include <fstream>

namespace moeblas::test {
namespace {

std::vector<float> with_plugin(const Compute& compute, Calls experts, Calls dense) {
    ggml_backend_ptr ours(ggml_backend_dev_init(plugin(), nullptr));
    const ggml_backend_ptr host(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    testing::internal::CaptureStderr();
    std::vector<float> values = compute({ours.get(), host.get()});
    ours.reset();
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_TRUE(log.ends_with(line_for(experts, dense))) << log;
    return values;
}

void expect_graph_as_host(const Compute& compute, Calls experts, Calls dense, double tolerance) {
    const std::vector<float> actual = with_plugin(compute, experts, dense);
    const ggml_backend_ptr host(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    EXPECT_LT(relative_error(actual, compute({host.get()})), tolerance);
}

void expect_as_host(const BlockCase& c, int blocks, int products, double tolerance = 1e-5) {
    expect_graph_as_host([&](const Backends& backends) { return compute(c, backends); }, {blocks, products}, {},
                         tolerance);
}

void expect_dense_as_host(Calls calls, const std::function<ggml_tensor*(const Dense&)>& build,
                          double tolerance = 2e-2) {
    expect_graph_as_host(dense_graph([&](const Dense& d) { return std::vector{build(d)}; }), {}, calls, tolerance);
}

TEST(Fused, EveryActivation) {
    const auto clamp = [](ggml_context* ctx, ggml_tensor* x, float least) { return ggml_clamp(ctx, x, least, 0.5F); };
    const std::vector<Activate> activations = {
        ggml_swiglu_split,
        ggml_geglu_erf_split,
        ggml_reglu_split,
        [](auto ctx, auto gate, auto up) { return ggml_swiglu_oai(ctx, gate, up, 1.3F, 0.8F); },
        [&](auto ctx, auto gate, auto up) {
            return ggml_swiglu_split(ctx, clamp(ctx, gate, -INFINITY), clamp(ctx, up, -0.5F));
        },
        [&](auto ctx, auto gate, auto up) {
            return ggml_mul(ctx, clamp(ctx, ggml_silu(ctx, gate), -INFINITY), clamp(ctx, up, -0.5F));
        },
        [](auto ctx, auto, auto up) { return ggml_silu(ctx, up); },
        [](auto ctx, auto, auto up) { return ggml_sqr(ctx, ggml_relu(ctx, up)); },
    };
    for (int index = 0; const Activate& activate : activations) {
        SCOPED_TRACE(index++);
        expect_as_host({.activate = activate}, 1, 0);
        expect_as_host({.activate = activate, .biases = true}, 1, 0);
    }
    // ggml reads this one from a table of f16.
    expect_as_host({.activate = ggml_geglu_split}, 1, 0, 1e-3);
}

TEST(Fused, EveryArrangement) {
    expect_as_host({.tokens = 1}, 1, 0);
    expect_as_host({.type = MOEBLAS_Q4_0, .tokens = 70}, 1, 0, 2e-2);
    expect_as_host({.merged = true}, 1, 0);
    expect_as_host({.merged = true, .biases = true}, 1, 0);
    expect_as_host({.slots = 1}, 1, 0);
    expect_as_host({.slots = 1, .weight_on_input = true}, 1, 0);
    expect_as_host({.tokens = 2, .experts = 300, .slots = 300, .summed = 4}, 1, 0);
}

TEST(Fused, ScalesOfExpertsAndOfDownsInput) {
    expect_as_host({.scales = true}, 1, 0);
    expect_as_host({.merged = true, .biases = true, .scales = true}, 1, 0);
    expect_as_host({.slots = 1, .weight_on_input = true, .scales = true}, 1, 0);
    expect_as_host({.rescaled = true}, 1, 0);
    expect_as_host({.biases = true, .scales = true, .rescaled = true}, 1, 0);
    expect_as_host({.inner_is_output = true, .scales = true, .rescaled = true}, 0, 3);
}

// Most of the difference is ggml's: for blocks of 256 it rounds activations more coarsely.
TEST(Fused, EveryTypeOfGguf) {
    for (const moeblas_type_info& type : weight_types()) {
        if (type.type >= static_cast<int>(GGML_TYPE_COUNT)) continue;
        SCOPED_TRACE(type.name);
        expect_as_host({.type = type.type, .hidden = 256, .width = 256}, 1, 0, 3e-2);
    }
}

TEST(Unfused, WhereAnIntermediateIsNeeded) {
    expect_as_host({.biases = true, .inner_used_again = true}, 0, 3);
    expect_as_host({.inner_is_output = true}, 0, 3);
    expect_as_host({.merged = true, .biases = true, .inner_is_output = true}, 0, 2);
    expect_as_host({.tokens = 2, .experts = 300, .slots = 300, .summed = 4, .inner_is_output = true}, 0, 3);
}

TEST(Unfused, WhereTheBlockIsUnknown) {
    expect_as_host({.activate = ggml_geglu_quick_split}, 0, 3, 1e-3);
    expect_as_host({.weight_on_input = true}, 0, 3);
    const auto uneven_clamps = [](ggml_context* ctx, ggml_tensor* gate, ggml_tensor* up) {
        return ggml_swiglu_split(ctx, ggml_clamp(ctx, gate, -0.5F, 0.5F), ggml_clamp(ctx, up, -0.5F, 0.5F));
    };
    expect_as_host({.activate = uneven_clamps}, 0, 3);
}

// The host's kernels then read the file's second mapping, and so give the host's bits.
TEST(Borrowed, SlowTypesGoToTheHostUnlessExpertsHaveManyTokens) {
    const auto borrowed = [](moeblas_type type, int64_t tokens) {
        return BlockCase{.type = type, .tokens = tokens, .hidden = 256, .width = 256, .borrowed = true};
    };
    expect_as_host(borrowed(MOEBLAS_Q2_K, 1), 0, 0, 1e-7);
    expect_as_host(borrowed(MOEBLAS_Q2_K, 8), 1, 0, 3e-2);
    expect_as_host(borrowed(MOEBLAS_TQ1_0, 8), 1, 0, 3e-2);
#ifdef __x86_64__
    expect_as_host(borrowed(MOEBLAS_Q5_K, 1), 1, 0, 3e-2);
#endif
    expect_as_host(borrowed(MOEBLAS_Q4_0, 1), 1, 0, 3e-2);
}

TEST(DenseProducts, EveryQuantizedTypeOfGguf) {
    for (const moeblas_type_info& type : weight_types()) {
        if (type.type >= static_cast<int>(GGML_TYPE_COUNT)) continue;
        SCOPED_TRACE(type.name);
        expect_dense_as_host({0, type.columns_multiple > 1 ? 1 : 0},
                             [&](const Dense& d) { return d.times(d.x, 37, static_cast<ggml_type>(type.type)); });
    }
}

TEST(DenseProducts, EveryShapeOfInput) {
    const auto expect_view = [](int products, int64_t columns, int64_t rows, int64_t planes) {
        expect_dense_as_host({0, products}, [&](const Dense& d) {
            return d.times(ggml_view_3d(d.ctx, d.x, columns, rows, planes, d.x->nb[1], d.x->nb[2], 0), 40);
        });
    };
    expect_view(1, 256, 1, 1);
    expect_view(1, 128, 6, 2);
    expect_view(1, 256, 1, 2);
    // These rows are unevenly spaced, so the host multiplies them.
    expect_view(0, 256, 4, 2);
    expect_dense_as_host({}, [](const Dense& d) { return d.times(ggml_permute(d.ctx, d.x, 0, 2, 1, 3), 40); });
}

TEST(DenseProducts, FuseIntoABlock) {
    expect_dense_as_host({1, 0}, [](const Dense& d) { return d.times(d.inner(), 256); });
    expect_dense_as_host({1, 0}, [](const Dense& d) { return d.times(d.inner(ggml_geglu_split), 256); });
    expect_dense_as_host({0, 3}, [](const Dense& d) { return d.times(d.inner(), 64); });
    expect_dense_as_host({0, 2}, [](const Dense& d) { return d.times(d.inner(), 256, GGML_TYPE_F16); });
    const Compute inner_is_output = dense_graph([](const Dense& d) {
        ggml_tensor* inner = d.inner();
        return std::vector{d.times(inner, 256), inner};
    });
    expect_graph_as_host(inner_is_output, {}, {0, 3}, 2e-2);
}

TEST(DenseProducts, OtherUsesOfPackedWeightsSeeTheirBytes) {
    const auto part = [](const Dense& d) {
        ggml_tensor* whole = d.matrix(40);
        return ggml_mul_mat(d.ctx, ggml_view_2d(d.ctx, whole, 256, 9, whole->nb[1], 5 * whole->nb[1]), d.x);
    };
    expect_dense_as_host({}, part, 1e-7);
    expect_dense_as_host({0, 1}, [](const Dense& d) {
        ggml_tensor* tied = d.matrix(256);
        ggml_tensor* tokens = ggml_argmax(d.ctx, ggml_reshape_2d(d.ctx, d.x, 256, 12));
        return ggml_mul_mat(d.ctx, tied, ggml_get_rows(d.ctx, tied, tokens));
    });
}

TEST(DenseProducts, ThatAreNotSelectedAreNotRun) {
    ggml_backend_ptr ours(ggml_backend_dev_init(plugin(), nullptr));
    const ggml_context_ptr weights = make_context();
    const ggml_context_ptr nodes = make_context();
    const Dense d{nodes.get(), weights.get(), ggml_new_tensor_1d(nodes.get(), GGML_TYPE_F32, 256)};
    std::array branches = {d.times(d.x, 8), d.times(d.inner(), 256), d.times(d.x, 8)};
    ggml_cgraph* graph = ggml_new_graph(d.ctx);
    ggml_build_forward_select(graph, branches.data(), branches.size(), 2);
    Random random;
    const auto held = load_weights(d.weights, ours.get(), random);
    const ggml_backend_buffer_ptr activations(ggml_backend_alloc_ctx_tensors(d.ctx, ours.get()));
    ggml_backend_buffer_clear(activations.get(), 0);
    write(d.x, gaussian(random, 256));
    ASSERT_EQ(ggml_backend_graph_compute(ours.get(), graph), GGML_STATUS_SUCCESS);
    for (const ggml_tensor* branch : branches)
        EXPECT_EQ(read<float>(branch) == std::vector<float>(branch->ne[0]), branch != branches[2]);
}

#ifdef WITH_GGML_1
TEST(Ggml1, ClampedSwiglu) {
    const auto clamped = [](auto ctx, auto gate, auto up) { return ggml_swiglu_clamp(ctx, gate, up, 0.5F); };
    expect_as_host({.activate = clamped}, 1, 0);
    expect_dense_as_host({1, 0}, [&](const Dense& d) { return d.times(d.inner(clamped), 256); });
}

TEST(Ggml1, AnIdOfMinusOneZeroesItsRow) {
    expect_as_host({.absent_ids = true}, 1, 0);
    expect_as_host({.biases = true, .absent_ids = true}, 1, 0);
    expect_as_host({.biases = true, .inner_is_output = true, .absent_ids = true}, 0, 3);
}

TEST(Ggml1, Situ) {
    const auto situ = [](float beta, float up_beta, float skew = 1) -> Activate {
        return [=](ggml_context* ctx, ggml_tensor* gate, ggml_tensor* up) {
            const auto cap = [&](ggml_tensor* x, float limit) {
                return ggml_scale(ctx, ggml_tanh(ctx, ggml_scale(ctx, x, skew / limit)), limit);
            };
            ggml_tensor* gated = ggml_mul(ctx, cap(gate, beta), ggml_sigmoid(ctx, gate));
            return ggml_mul(ctx, gated, up_beta > 0 ? cap(up, up_beta) : up);
        };
    };
    expect_as_host({.activate = situ(0.7F, 0.3F)}, 1, 0);
    expect_as_host({.activate = situ(0.7F, 0), .merged = true, .biases = true}, 1, 0);
    expect_as_host({.activate = situ(0.7F, 0.3F, 2)}, 0, 3);
}

// ggml's CPU back end ignores the request, so the reference is a product by the expanded weights.
TEST(Ggml1, APrecisionRequestKeepsTheInputUnrounded) {
    const auto error = [](ggml_prec precision) {
        const Compute both = dense_graph([&](const Dense& d) {
            ggml_tensor* matrix = d.matrix(40);
            ggml_tensor* product = ggml_mul_mat(d.ctx, matrix, d.x);
            ggml_prec_set_src(product, precision, 1);
            return std::vector{product, ggml_mul_mat(d.ctx, ggml_cast(d.ctx, matrix, GGML_TYPE_F32), d.x)};
        });
        const std::vector<float> values = with_plugin(both, {}, {0, 1});
        const auto middle = values.begin() + std::ssize(values) / 2;
        return relative_error({values.begin(), middle}, {middle, values.end()});
    };
    EXPECT_LT(error(GGML_PREC_BF16), 1e-5);
    EXPECT_GT(error(GGML_PREC_Q8), 1e-4);

    for (const bool unfused : {false, true}) {
        const auto with = [&](ggml_prec precision) {
            const BlockCase c{.type = MOEBLAS_Q8_0, .inner_is_output = unfused, .on_product = [&](ggml_tensor* y) {
                                  ggml_prec_set_src(y, precision, 1);
                              }};
            return with_plugin([&](const Backends& backends) { return compute(c, backends); },
                               unfused ? Calls{0, 3} : Calls{1, 0}, {});
        };
        const double rounding = relative_error(with(GGML_PREC_Q8), with(GGML_PREC_F32));
        EXPECT_TRUE(rounding > 1e-4 && rounding < 2e-2) << rounding;
    }
}

TEST(Ggml1, F8IsLeftToTheHostUnlessRowsAreMultiplesOf32) {
    for (const int64_t columns : {256, 288, 272}) {
        const ggml_context_ptr context = make_context();
        const Dense d{context.get(), context.get(), ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, columns, 512)};
        ggml_tensor* product = d.times(d.x, 64, GGML_TYPE_F8_E4M3);
        const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(plugin()), 0));
        product->src[0]->buffer = empty.get();
        EXPECT_EQ(ggml_backend_dev_supports_op(plugin(), product), columns % 32 == 0);
    }
}
#endif

TEST(Buffers, ReturnWhatWasWritten) {
    const ggml_context_ptr context = make_context();
    const std::vector<ggml_tensor*> tensors = {
        ggml_new_tensor_3d(context.get(), GGML_TYPE_Q4_K, 256, 10, 3),
        ggml_set_name(ggml_new_tensor_3d(context.get(), GGML_TYPE_Q5_0, 64, 10, 3), "ffn_gate_up_exps"),
        ggml_new_tensor_3d(context.get(), GGML_TYPE_IQ1_S, 256, 10, 3),
        ggml_new_tensor_3d(context.get(), GGML_TYPE_I16, 256, 10, 3),
        ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, 100, 3),
        ggml_set_name(ggml_new_tensor_2d(context.get(), GGML_TYPE_Q6_K, 256, 10), "ffn_gate_up"),
    };
    const ggml_backend_buffer_ptr buffer(
        ggml_backend_alloc_ctx_tensors_from_buft(context.get(), ggml_backend_dev_buffer_type(plugin())));
    Random random;
    for (ggml_tensor* tensor : tensors) {
        SCOPED_TRACE(ggml_type_name(tensor->type));
        std::vector<uint8_t> bytes(ggml_nbytes(tensor));
        std::ranges::generate(bytes, std::ref(random));
        write(tensor, bytes);
        EXPECT_TRUE(read<uint8_t>(tensor) == bytes);

        std::vector<uint8_t> part(50);
        ggml_backend_tensor_get(tensor, part.data(), 700, part.size());
        EXPECT_TRUE(std::ranges::equal(part, std::span(bytes).subspan(700, 50)));
        ggml_backend_tensor_set(tensor, part.data(), 7, part.size());
        std::ranges::copy(part, &bytes[7]);
        EXPECT_TRUE(read<uint8_t>(tensor) == bytes);
        write(tensor, bytes);
    }
    ggml_backend_buffer_clear(buffer.get(), 9);
    for (const ggml_tensor* tensor : tensors)
        EXPECT_TRUE(read<uint8_t>(tensor) == std::vector<uint8_t>(ggml_nbytes(tensor), 9));
}

// Borrowed weights show a later change to their file, and outlive the mapping that they came from.
TEST(Buffers, BorrowWhatWouldFillMemory) {
    constexpr size_t kBytes = 1 << 16;
    const size_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    for (const size_t size : {kBytes, memory}) {
        const ggml_context_ptr context = make_context();
        ggml_tensor* stack = ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, 64, 64, 4);
        const ggml_backend_buffer_ptr buffer(
            ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(plugin()), size));
        ggml_backend_tensor_alloc(buffer.get(), stack, ggml_backend_buffer_get_base(buffer.get()));
        void* file = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        ASSERT_NE(file, MAP_FAILED);
        static_cast<float*>(file)[0] = 1;
        ggml_backend_tensor_set(stack, file, 0, kBytes);
        static_cast<float*>(file)[0] += 1;
        munmap(file, kBytes);
        EXPECT_EQ(read<float>(stack)[0], size == memory ? 2 : 1);
    }
}

// With no room for a packed copy or for a second mapping, the buffer itself holds the stack.
TEST(Buffers, HoldWhatNoAddressesAreLeftFor) {
    const ggml_context_ptr context = make_context();
    ggml_tensor* stack = ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, 1024, 1024, 8);
    const ggml_backend_buffer_ptr buffer(
        ggml_backend_alloc_ctx_tensors_from_buft(context.get(), ggml_backend_dev_buffer_type(plugin())));
    std::vector<int32_t> values(ggml_nelements(stack));
    std::iota(values.begin(), values.end(), 0);

    rlimit usual{};
    getrlimit(RLIMIT_AS, &usual);
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit tight{pages * sysconf(_SC_PAGESIZE) + ggml_nbytes(stack) / 2, usual.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
    write(stack, values);
    setrlimit(RLIMIT_AS, &usual);
    EXPECT_TRUE(read<int32_t>(stack) == values);
}

}  // namespace
}  // namespace moeblas::test
