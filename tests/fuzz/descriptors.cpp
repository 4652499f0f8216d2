// An input makes a Caller's choices for one operation on the CPU: its desc, and if that is accepted, one call.
#include <algorithm>
#include <array>

#include "caller.hpp"
#include "moeblas/compat.h"
#include "moeblas/quantize.h"
#include "moeblas/reference.h"

namespace moeblas::fuzz {
namespace {

using enum Contents;

// Sizes are doubles here, so that absurd ones cannot overflow.
struct Planned {
    const moeblas_plan* plan;
    int64_t tokens, workspace;
    double t;
};

template <class Desc>
Planned plan(Caller& c, moeblas_status (*make)(moeblas_device*, const Desc*, moeblas_plan**), Desc& desc,
             int64_t tokens) {
    desc.max_tokens = c.sometimes() ? c.number(40, 99) : 0;
    moeblas_plan* made = nullptr;
    c.need(make(cpu(), c.stated(desc), &made));
    c.at_end(made, [](void* object) { moeblas_plan_destroy(static_cast<moeblas_plan*>(object)); });
    Planned planned{made, tokens, 0, static_cast<double>(tokens)};
    c.need(moeblas_plan_workspace(made, tokens, &planned.workspace));
    return planned;
}

template <class Args>
void run(Caller& c, const Planned& p,
         moeblas_status (*call)(const moeblas_plan*, const Args*, moeblas_buffer, moeblas_stream), Args& args,
         double products_a_token) {
    args.struct_size = sizeof(args);
    args.tokens = p.tokens;
    c.call(p.t * products_a_token, p.workspace,
           [&](moeblas_buffer workspace, moeblas_stream stream) { return call(p.plan, &args, workspace, stream); });
}

int64_t tokens(Caller& c) { return c.number(0, 40); }
int64_t rows(Caller& c) { return c.number(1, 70); }
int32_t experts(Caller& c) { return c.small(1, 5); }
int32_t top_k(Caller& c) { return c.small(1, 3); }
int32_t flag(Caller& c) { return c.small(0, 1); }
moeblas_precision precision(Caller& c) { return c.sometimes() ? c.small(1, 2) : 0; }

moeblas_route_desc routing(Caller& c, int32_t count) {
    return {sizeof(moeblas_route_desc),
            count,
            top_k(c),
            c.small(0, 2),
            flag(c),
            c.real(),
            c.sometimes() ? c.small(1, 4) : 0,
            c.sometimes() ? c.small(1, 2) : 0};
}

void gemm(Caller& c) {
    moeblas_gemm_desc d{0, c.weight_type(), precision(c), rows(c), c.columns(), 0, c.sometimes()};
    const Planned p = plan(c, moeblas_plan_gemm, d, tokens(c));
    const float alpha = c.real();
    moeblas_gemm_args args{.weights = c.weights(d.type, 1, d.rows, d.columns),
                           .x = c.view(c.float_type(), p.t, d.transposed != 0 ? d.rows : d.columns),
                           .y = c.view(c.float_type(), p.t, d.transposed != 0 ? d.columns : d.rows),
                           .bias = c.optional_view(MOEBLAS_F32, 1, d.rows),
                           .alpha = c.sometimes() ? &alpha : nullptr,
                           .beta = c.real()};
    run(c, p, moeblas_gemm, args, d.rows * d.columns);
}

void route(Caller& c) {
    moeblas_route_desc d = routing(c, c.small(1, 70));
    const Planned p = plan(c, moeblas_plan_route, d, tokens(c));
    moeblas_route_args args{.logits = c.view(c.float_type(), p.t, d.experts),
                            .selection_bias = c.optional_view(MOEBLAS_F32, 1, d.experts),
                            .expert_scale = c.optional_view(MOEBLAS_F32, 1, d.experts),
                            .ids = c.view(MOEBLAS_I32, p.t, d.top_k),
                            .weights = c.view(MOEBLAS_F32, p.t, d.top_k)};
    run(c, p, moeblas_route, args, d.experts * d.top_k);
}

void map_experts(Caller& c, auto& args) {
    if (!c.sometimes()) return;
    args.expert_map_size = c.number(1, 9);
    args.expert_map = c.view(MOEBLAS_I32, 1, args.expert_map_size);
}

void sort_then_moe_gemm(Caller& c) {
    moeblas_moe_gemm_desc d{0,        experts(c),      top_k(c), rows(c),         c.columns(),
                            0,        c.weight_type(), flag(c),  c.weight_type(), c.small(0, 8),
                            c.real(), c.real(),        flag(c),  flag(c),         precision(c)};
    const Planned p = plan(c, moeblas_plan_moe_gemm, d, tokens(c));
    const double pairs = p.t * d.top_k;
    moeblas_sort_desc sorting{0, d.experts, d.top_k};
    moeblas_sort_args sorted{.ids = c.view(MOEBLAS_I32, p.t, d.top_k),
                             .offsets = c.view(MOEBLAS_I32, 1, d.experts + 1),
                             .positions = c.view(MOEBLAS_I32, 1, pairs)};
    map_experts(c, sorted);
    run(c, plan(c, moeblas_plan_sort, sorting, p.tokens), moeblas_sort, sorted, d.top_k);

    moeblas_moe_gemm_args args{.weights = c.weights(d.type, d.experts, d.rows, d.columns),
                               .bias = c.optional_view(MOEBLAS_F32, d.experts, d.rows),
                               .offsets = sorted.offsets,
                               .positions = sorted.positions,
                               .x = c.view(c.float_type(), d.input_per_pair != 0 ? pairs : p.t, d.columns),
                               .y = c.view(c.float_type(), d.combine != 0 ? p.t : pairs, d.rows),
                               .scales = c.optional_view(MOEBLAS_F32, 1, d.experts)};
    if (d.gated != 0) {
        args.gate = c.weights(d.gate_type, d.experts, d.rows, d.columns);
        args.gate_bias = c.optional_view(MOEBLAS_F32, d.experts, d.rows);
        args.gate_scales = c.optional_view(MOEBLAS_F32, 1, d.experts);
    }
    if (d.combine != 0) {
        args.routing_weights = c.optional_view(MOEBLAS_F32, p.t, d.top_k);
        args.addend = c.sometimes() ? args.y : c.optional_view(c.float_type(), p.t, d.rows);
    }
    run(c, p, moeblas_moe_gemm, args, d.top_k * d.rows * d.columns);
}

void add_token_views(Caller& c, auto& args, double t, int64_t hidden) {
    args.x = c.view(c.float_type(), t, hidden);
    args.y = c.sometimes() ? args.x : c.view(c.float_type(), t, hidden);
    args.addend = c.sometimes() ? args.y : c.optional_view(c.float_type(), t, hidden);
}

void moe(Caller& c) {
    const int64_t hidden = c.columns();
    const int64_t width = c.sometimes() ? c.columns() : rows(c);
    moeblas_moe_desc d{0,
                       experts(c),
                       top_k(c),
                       hidden,
                       width,
                       0,
                       c.weight_type(hidden),
                       c.weight_type(hidden),
                       c.weight_type(width),
                       flag(c),
                       c.small(0, 8),
                       c.real(),
                       c.real(),
                       flag(c),
                       precision(c),
                       flag(c)};
    const Planned p = plan(c, moeblas_plan_moe, d, tokens(c));
    moeblas_moe_args args{.up = c.weights(d.up_type, d.experts, d.width, d.hidden),
                          .down = c.weights(d.down_type, d.experts, d.hidden, d.width),
                          .up_bias = c.optional_view(MOEBLAS_F32, d.experts, d.width),
                          .down_bias = c.optional_view(MOEBLAS_F32, d.experts, d.hidden),
                          .ids = c.sometimes() ? moeblas_view{} : c.view(MOEBLAS_I32, p.t, d.top_k),
                          .routing_weights = c.optional_view(MOEBLAS_F32, p.t, d.top_k),
                          .up_scales = c.optional_view(MOEBLAS_F32, 1, d.experts),
                          .down_scales = c.optional_view(MOEBLAS_F32, 1, d.experts)};
    add_token_views(c, args, p.t, d.hidden);
    map_experts(c, args);
    if (d.reordered != 0) args.up_order = c.view(MOEBLAS_I32, d.experts, d.hidden);
    if (d.ungated == 0) {
        args.gate = c.weights(d.gate_type, d.experts, d.width, d.hidden);
        args.gate_bias = c.optional_view(MOEBLAS_F32, d.experts, d.width);
        args.gate_scales = c.optional_view(MOEBLAS_F32, 1, d.experts);
        if (d.reordered != 0)
            args.gate_order = c.sometimes() ? args.up_order : c.view(MOEBLAS_I32, d.experts, d.hidden);
    }
    run(c, p, moeblas_moe, args, d.top_k * d.hidden * d.width);
}

moeblas_experts draw_experts(Caller& c, int64_t count, int64_t hidden) {
    const int64_t width = c.sometimes() ? c.columns() : rows(c);
    const double e = std::max<int64_t>(count, 1);
    const bool gated = !c.sometimes();
    const bool reordered = c.sometimes();
    const auto order = [&] { return reordered ? static_cast<int32_t*>(c.memory(4 * e * hidden, kIds)) : nullptr; };
    return {.struct_size = sizeof(moeblas_experts),
            .gate = gated ? c.tensor(c.weight_type(hidden), count, width, hidden) : nullptr,
            .up = c.tensor(c.weight_type(hidden), count, width, hidden),
            .down = c.tensor(c.weight_type(width), count, hidden, width),
            .gate_bias = gated ? c.optional_floats(e * width) : nullptr,
            .up_bias = c.optional_floats(e * width),
            .down_bias = c.optional_floats(e * hidden),
            .activation = c.small(0, 8),
            .limit = c.real(),
            .alpha = c.real(),
            .gate_scales = gated ? c.optional_floats(e) : nullptr,
            .up_scales = c.optional_floats(e),
            .down_scales = c.optional_floats(e),
            .gate_order = gated ? order() : nullptr,
            .up_order = order()};
}

void layer(Caller& c) {
    const int64_t hidden = c.columns();
    moeblas_route_desc choice = routing(c, c.small(3, 4));
    moeblas_experts routed = draw_experts(c, choice.experts, hidden);
    moeblas_experts shared = c.sometimes() ? draw_experts(c, 1, hidden) : moeblas_experts{};
    moeblas_layer_desc d{.experts = c.stated(routed),
                         .routing = c.stated(choice),
                         .router = c.sometimes() ? nullptr : c.tensor(c.weight_type(hidden), 1, choice.experts, hidden),
                         .router_bias = c.optional_floats(choice.experts),
                         .selection_bias = c.optional_floats(choice.experts),
                         .expert_scale = c.optional_floats(choice.experts),
                         .weight_on_input = flag(c),
                         .shared = shared.up != nullptr ? c.stated(shared) : nullptr};
    if (d.shared != nullptr && c.sometimes()) d.shared_gate = c.tensor(c.weight_type(hidden), 1, 1, hidden);
    moeblas_weights_options packing{.borrow = flag(c)};
    moeblas_layer_options options{0, c.sometimes() ? c.number(40, 99) : 0, precision(c), c.stated(packing)};
    moeblas_layer* made = nullptr;
    c.need_memory();
    c.need(moeblas_layer_create(cpu(), c.stated(d), c.stated(options), &made));
    c.at_end(made, [](void* object) { moeblas_layer_destroy(static_cast<moeblas_layer*>(object)); });

    moeblas_layer_args args{sizeof(args), tokens(c)};
    const double t = args.tokens;
    add_token_views(c, args, t, hidden);
    if (d.router == nullptr || c.sometimes()) {
        args.ids = c.view(MOEBLAS_I32, t, choice.top_k);
        args.routing_weights = c.optional_view(MOEBLAS_F32, t, choice.top_k);
    }
    int64_t bytes = 0;
    c.need(moeblas_layer_workspace(made, args.tokens, &bytes));
    c.call(t * choice.top_k * hidden * routed.up->rows, bytes, [&](moeblas_buffer workspace, moeblas_stream stream) {
        return moeblas_layer_run(made, &args, workspace, stream);
    });
}

// Packing, unpacking, expanding, decoding and quantizing.
void tensor(Caller& c) {
    const moeblas_tensor& from = *c.tensor(c.weight_type(), c.number(0, 3), rows(c), c.columns());
    moeblas_weights* packed = nullptr;
    c.need(moeblas_weights_create(cpu(), &from, nullptr, &packed));
    c.at_end(packed, [](void* object) { moeblas_weights_destroy(static_cast<moeblas_weights*>(object)); });
    const int64_t lines = std::max<int64_t>(from.experts, 1) * from.rows;
    const auto room_for = [&](moeblas_type type) {
        moeblas_type_info info{sizeof(info)};
        c.need(moeblas_type_describe(type, &info));
        return std::vector<char>(lines * ((from.columns + info.block_values - 1) / info.block_values) *
                                 info.block_bytes);
    };
    std::vector<char> bytes = room_for(from.type);
    expect(accepted(moeblas_weights_unpack(packed, bytes.data(), std::ssize(bytes))), "weights unpack");
    std::vector<float> values(lines * from.columns);
    expect(accepted(moeblas_reference_dequantize(&from, values.data(), std::ssize(values))), "weights decode");
    if (from.type == MOEBLAS_Q4_0) {
        std::vector<uint16_t> scales(values.size() / 32);
        std::vector<uint32_t> codes(values.size() / 8);
        c.need(moeblas_q4_0_to_planes(&from, scales.data(), codes.data()));
        c.need(moeblas_q4_0_from_planes(lines / from.rows, from.rows, from.columns, scales.data(), codes.data(),
                                        bytes.data()));
    }
    const moeblas_type type = c.weight_type();
    bytes = room_for(type);
    accepted(moeblas_quantize(&from, type, nullptr, bytes.data(), std::ssize(bytes)));
    const int64_t first = c.number(0, 1);
    const int64_t count = c.number(0, 2);
    const moeblas_view to = c.view(c.float_type(), static_cast<double>(count) * from.rows, from.columns);
    c.call(0, 0, [&](moeblas_buffer, moeblas_stream stream) {
        return moeblas_weights_expand(packed, first, count, to, stream);
    });
}

void q8_gemm(Caller& c) {
    moeblas_q8_gemm_desc d{0,
                           c.number(0, 70),
                           c.sometimes() ? c.number(0, 70) : c.columns(),
                           0,
                           0,
                           flag(c),
                           flag(c),
                           c.sometimes() ? 1 : 0,
                           flag(c)};
    d.ldb = c.stride(d.transpose_b != 0 ? d.k : d.n);
    const Planned p = plan(c, moeblas_plan_q8_gemm, d, tokens(c));
    const float alpha = c.real();
    moeblas_q8_gemm_args args{.lda = c.stride(d.transpose_a != 0 ? p.tokens : d.k),
                              .weights = d.packed != 0 ? c.weights(MOEBLAS_Q8_0, 1, d.n, d.k) : nullptr,
                              .ldc = c.stride(d.n),
                              .alpha = c.sometimes() ? &alpha : nullptr,
                              .beta = c.real()};
    c.buffer(args.a);
    if (d.packed == 0) c.buffer(args.b);
    c.buffer(args.c);
    run(c, p, moeblas_q8_gemm, args, d.n * d.k);
}

void add_tiles(Caller& c, moeblas_tile_tables& tables) {
    tables.capacity = c.sometimes() ? c.number(1, 12) : 0;
    for (moeblas_buffer* buffer : {&tables.positions, &tables.experts, &tables.count}) c.buffer(*buffer, kIds);
}

void add_planes(Caller& c, moeblas_q8_1_planes& planes) {
    for (moeblas_buffer* buffer : {&planes.codes, &planes.scales, &planes.sums}) c.buffer(*buffer);
}

void quantize_q8_1(Caller& c) {
    moeblas_grouped_gemm_desc d{0, experts(c), top_k(c), 0, c.columns(), 0, flag(c)};
    const Planned p = plan(c, moeblas_plan_quantize_q8_1, d, tokens(c));
    moeblas_quantize_q8_1_args args{.x = c.view(c.float_type(), d.input_per_pair != 0 ? p.t * d.top_k : p.t, d.k)};
    add_tiles(c, args.tables);
    add_planes(c, args.planes);
    run(c, p, moeblas_quantize_q8_1, args, d.top_k * d.k);
}

// The tables are the sorter's, or hold anything.
void grouped_gemm(Caller& c) {
    moeblas_grouped_gemm_desc d{0, experts(c), top_k(c), rows(c), c.columns(), 0, flag(c), flag(c)};
    const Planned p = plan(c, moeblas_plan_grouped_gemm, d, tokens(c));
    moeblas_sort_tiles_args sorted{};
    moeblas_grouped_gemm_args args{};
    const bool sorts = !c.sometimes();
    add_tiles(c, sorts ? sorted.tables : args.tables);
    if (sorts) {
        moeblas_sort_desc sorting{0, d.experts, d.top_k};
        sorted.ids = c.view(MOEBLAS_I32, p.t, d.top_k);
        run(c, plan(c, moeblas_plan_sort_tiles, sorting, p.tokens), moeblas_sort_tiles, sorted, d.top_k);
        args.tables = sorted.tables;
    }
    add_planes(c, args.planes);
    if (d.packed != 0) {
        args.weights = c.weights(MOEBLAS_Q4_0, d.experts, d.n, d.k);
    } else {
        c.buffer(args.weight_scales);
        c.buffer(args.weight_codes, kAnyBits);
    }
    c.buffer(args.y);
    run(c, p, moeblas_grouped_gemm, args, d.top_k * d.n * d.k);
}

moeblas_scaled_operand scaled_operand(Caller& c, moeblas_major deep) {
    moeblas_scaled_operand operand{c.small(0, 9), c.sometimes() ? flag(c) : deep};
    if (flag(c) != 0) operand.scale_span = c.sometimes() ? MOEBLAS_SPAN_ALL : c.small(1, 40);
    if (operand.scale_span != 0 && flag(c) != 0) operand.scale_depth = static_cast<int32_t>(c.columns());
    return operand;
}

void add_scales(Caller& c, moeblas_scale_table& table, const moeblas_scaled_operand& operand) {
    if (operand.scale_span == 0) return;
    if (c.sometimes()) table = {{}, c.number(0, 99), c.number(0, 9), c.number(0, 9)};
    c.buffer(table.values);
}

void scaled_gemm(Caller& c) {
    moeblas_scaled_gemm_desc d{0,
                               c.small(0, 2),
                               experts(c),
                               top_k(c),
                               c.small(1, 33),
                               rows(c),
                               c.columns(),
                               0,
                               scaled_operand(c, MOEBLAS_ROW_MAJOR),
                               scaled_operand(c, MOEBLAS_COLUMN_MAJOR),
                               0,
                               0,
                               c.float_type(),
                               flag(c),
                               c.sometimes() ? c.small(-1, 8) : 0,
                               c.real(),
                               c.real(),
                               flag(c),
                               c.sometimes() ? 1 : 0,
                               c.weight_type()};
    d.stride_b = c.stride(d.b.major == MOEBLAS_COLUMN_MAJOR ? d.k : d.n);
    d.stride_e = c.sometimes() ? c.number(40000, 40009) : c.stride(0);
    const Planned p = plan(c, moeblas_plan_scaled_gemm, d, tokens(c));
    moeblas_sort_blocks_args sorted{.tables = {.capacity = c.sometimes() ? c.number(1, 240) : 0}};
    moeblas_scaled_gemm_args args{.tables = sorted.tables};
    const bool sorts = !c.sometimes();
    moeblas_block_tables& tables = sorts ? sorted.tables : args.tables;
    c.buffer(tables.sorted, kBlockRows);
    c.buffer(tables.experts, kIds);
    c.buffer(tables.count, kIds);
    if (flag(c) != 0) c.buffer(tables.weights);
    if (sorts) {
        moeblas_sort_blocks_desc sorting{0, d.experts, d.top_k, 0, d.block_rows, flag(c)};
        sorted.ids = c.view(MOEBLAS_I32, p.t, d.top_k);
        sorted.routing_weights = c.optional_view(MOEBLAS_F32, p.t, d.top_k);
        if (const int64_t bytes = c.sometimes() ? c.number(0, 99) : 0) sorted.clear = {c.memory(bytes), 0, bytes};
        run(c, plan(c, moeblas_plan_sort_blocks, sorting, p.tokens), moeblas_sort_blocks, sorted, d.top_k);
        args.tables = sorted.tables;
    }
    args.stride_a = c.stride(d.a.major == MOEBLAS_ROW_MAJOR ? d.k : p.tokens * d.top_k);
    args.stride_c = c.stride(d.c_major == MOEBLAS_ROW_MAJOR ? d.n : p.tokens * d.top_k);
    c.buffer(args.a);
    add_scales(c, args.a_scales, d.a);
    if (d.packed == 0) {
        c.buffer(args.b);
        add_scales(c, args.b_scales, d.b);
    } else {
        const bool halves = d.kind == MOEBLAS_GATE_UP;
        args.weights = c.weights(d.packed_type, d.experts, halves ? d.n / 2 : d.n, d.k);
        if (halves) args.gate = c.weights(d.packed_type, d.experts, d.n / 2, d.k);
    }
    if (c.sometimes()) c.buffer(args.bias);
    c.buffer(args.c);
    run(c, p, moeblas_scaled_gemm, args, d.top_k * d.n * d.k);
}

}  // namespace
}  // namespace moeblas::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    using namespace moeblas::fuzz;
    constexpr std::array kOperations = {gemm,   route,   sort_then_moe_gemm, moe,          layer,
                                        tensor, q8_gemm, quantize_q8_1,      grouped_gemm, scaled_gemm};
    Caller caller(data, size);
    try {
        kOperations[static_cast<uint32_t>(caller.small(0, kOperations.size() - 1)) % kOperations.size()](caller);
    } catch (const Caller::Stop&) {
    }
    return 0;
}
