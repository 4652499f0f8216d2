// moeblas_layer, composed from a back end's operations. The shared expert and the caller's addend are summed in f32 in
// the workspace and enter the routed experts' combine as its addend, so the output is rounded once.
#include <algorithm>
#include <vector>

#include "api/checks.hpp"
#include "api/guard.hpp"
#include "api/handles.hpp"
#include "backend/carver.hpp"

namespace moeblas::impl {
namespace {

// A copy of an optional f32 or i32 matrix on the device.
class DeviceTable {
public:
    template <class T>
    DeviceTable(Device& device, const T* values, int64_t rows, int64_t columns)
        : memory_(nullptr, Free{&device}),
          columns_(columns),
          element_(std::is_integral_v<T> ? Element::kI32 : Element::kF32) {
        if (values == nullptr) return;
        const int64_t bytes = rows * columns * element_bytes(element_);
        memory_.reset(device.allocate(bytes));
        device.write({memory_.get()}, values, bytes);
    }
    View view() const { return {{memory_.get()}, columns_, element_}; }

private:
    struct Free {
        Device* device;
        void operator()(void* base) const { device->free(base); }
    };
    std::unique_ptr<void, Free> memory_;
    int64_t columns_;
    Element element_;
};

class OwnedProjection {
public:
    OwnedProjection(const DeviceRef& device, const StoredTensor& tensor, const float* bias,
                    const moeblas_weights_options* options, const float* scales = nullptr,
                    const int32_t* order = nullptr)
        : weights_{device, tensor.format, tensor.shape, pack_weights(*device, tensor, options)},
          bias_(*device->backend, bias, tensor.shape.experts, tensor.shape.rows),
          scales_(*device->backend, scales, 1, tensor.shape.experts),
          order_(*device->backend, order, tensor.shape.experts, tensor.shape.columns) {}
    Projection get() const { return {weights_.packed.get(), bias_.view(), scales_.view(), order_.view()}; }
    const moeblas_weights* weights() const { return &weights_; }

private:
    moeblas_weights weights_;
    DeviceTable bias_, scales_, order_;
};

// Logits in f32, then ids and weights. The shared expert's sigmoid gate is a router with one expert.
class RouterStage {
public:
    struct Tables {
        View logits, ids, weights;
    };

    RouterStage(const DeviceRef& device, const StoredTensor& tensor, const Router& router, const float* bias = nullptr,
                const float* selection_bias = nullptr, const float* expert_scale = nullptr)
        : router_(router),
          projection_(device, tensor, bias, nullptr),
          selection_bias_(*device->backend, selection_bias, 1, router.experts),
          expert_scale_(*device->backend, expert_scale, 1, router.experts),
          gemm_(
              device->backend->plan(GemmProblem{tensor.layout, router.experts, tensor.shape.columns, Precision::kF32})),
          route_(device->backend->plan(router)) {}

    Tables tables(Carver& carver, int64_t tokens) const {
        return {carver.take_rows(tokens, router_.experts, Element::kF32),
                carver.take_rows(tokens, router_.top_k, Element::kI32),
                carver.take_rows(tokens, router_.top_k, Element::kF32)};
    }
    int64_t scratch_bytes(int64_t tokens) const {
        return std::max(gemm_->workspace_bytes(tokens), route_->workspace_bytes(tokens));
    }
    std::string kernels() const { return gemm_->kernels() + ", " + route_->kernels(); }
    const moeblas_weights* weights() const { return projection_.weights(); }

    void run(int64_t tokens, const View& x, const Tables& to, const Address& scratch, Stream stream) const {
        gemm_->run({tokens, projection_.get(), x, to.logits, 1, 0}, scratch, stream);
        route_->run({tokens, to.logits, selection_bias_.view(), expert_scale_.view(), to.ids, to.weights}, scratch,
                    stream);
    }

private:
    Router router_;
    OwnedProjection projection_;
    DeviceTable selection_bias_, expert_scale_;
    std::unique_ptr<Plan<GemmCall>> gemm_;
    std::unique_ptr<Plan<RouteCall>> route_;
};

// A scale on the output goes into down's scales and biases, so that no kernel needs to know of it.
OwnedProjection scaled_down(const DeviceRef& device, const StoredExperts& experts, double scale,
                            const moeblas_weights_options* options) {
    if (scale == 1) return {device, experts.down, experts.down_bias, options, experts.down_scales};
    const auto scaled = [&](const float* values, int64_t count) {
        std::vector<float> result(count);
        for (int64_t i = 0; i < count; ++i) result[i] = static_cast<float>(scale * (values != nullptr ? values[i] : 1));
        return result;
    };
    const Shape& shape = experts.down.shape;
    const bool biased = experts.down_bias != nullptr;
    return {device, experts.down, biased ? scaled(experts.down_bias, shape.experts * shape.rows).data() : nullptr,
            options, scaled(experts.down_scales, shape.experts).data()};
}

class ExpertStage {
public:
    ExpertStage(const DeviceRef& device, const StoredExperts& experts, int32_t top_k, bool weight_on_input,
                double output_scale, Precision precision, const moeblas_weights_options* options)
        : plan_(device->backend->plan(MoeProblem{
              .experts = static_cast<int32_t>(experts.up.shape.experts),
              .top_k = top_k,
              .hidden = experts.up.shape.columns,
              .width = experts.up.shape.rows,
              .gate = experts.gate ? std::optional(experts.gate->layout) : std::nullopt,
              .up = experts.up.layout,
              .down = experts.down.layout,
              .activation = checked_activation(experts.activation, experts.limit, experts.alpha),
              .weight_on_input = weight_on_input,
              .precision = precision,
              .reordered = experts.up_order != nullptr,
          })),
          up_(device, experts.up, experts.up_bias, options, experts.up_scales, experts.up_order),
          down_(scaled_down(device, experts, output_scale, options)) {
        if (!experts.gate) return;
        // Equal orders share one table, and so one gather.
        const int64_t entries = experts.up_order != nullptr ? experts.up.shape.experts * experts.up.shape.columns : 0;
        const bool shared = std::equal(experts.up_order, experts.up_order + entries, experts.gate_order);
        gate_.emplace(device, *experts.gate, experts.gate_bias, options, experts.gate_scales,
                      shared ? nullptr : experts.gate_order);
    }

    int64_t scratch_bytes(int64_t tokens) const { return plan_->workspace_bytes(tokens); }
    std::string kernels() const { return plan_->kernels(); }
    const moeblas_weights* weights(moeblas_layer_part part) const {
        if (part == MOEBLAS_PART_GATE) return gate_ ? gate_->weights() : nullptr;
        return part == MOEBLAS_PART_UP ? up_.weights() : down_.weights();
    }

    void run(MoeCall call, const Address& scratch, Stream stream) const {
        if (gate_) call.gate = gate_->get();
        call.up = up_.get();
        call.down = down_.get();
        if (gate_ && !call.gate.order) call.gate.order = call.up.order;
        plan_->run(call, scratch, stream);
    }

private:
    std::unique_ptr<Plan<MoeCall>> plan_;
    OwnedProjection up_, down_;
    std::optional<OwnedProjection> gate_;
};

class ComposedLayer {
public:
    ComposedLayer(DeviceRef device, const StoredLayer& block, const moeblas_layer_options& options)
        : device_(std::move(device)),
          hidden_(block.hidden()),
          top_k_(block.routing.top_k),
          max_tokens_(checked_max_tokens(options.max_tokens, top_k_)),
          routed_(device_, block.experts, top_k_, block.weight_on_input, block.output_scale,
                  checked_precision(options.precision), options.weights),
          expert_map_(*device_->backend, block.expert_map, 1, block.routing.experts),
          map_size_(block.expert_map != nullptr ? block.routing.experts : 0),
          kernels_("experts: " + routed_.kernels()) {
        if (block.router) {
            router_.emplace(device_, *block.router, checked_router(block.routing), block.router_bias,
                            block.selection_bias, block.expert_scale);
            kernels_ += "; router: " + router_->kernels();
        }
        if (block.shared) {
            shared_.emplace(device_, *block.shared, 1, false, block.output_scale, checked_precision(options.precision),
                            nullptr);
            kernels_ += "; shared expert: " + shared_->kernels();
        }
        if (block.shared_gate) {
            shared_gate_.emplace(device_, *block.shared_gate,
                                 checked_router({.experts = 1, .top_k = 1, .scoring = MOEBLAS_SIGMOID}));
        }
    }

    const std::string& kernels() const { return kernels_; }

    const moeblas_weights* weights(moeblas_layer_part part) const {
        if (part >= MOEBLAS_PART_GATE && part <= MOEBLAS_PART_DOWN) return routed_.weights(part);
        if (part >= MOEBLAS_PART_SHARED_GATE && part <= MOEBLAS_PART_SHARED_DOWN && shared_)
            return shared_->weights(part - MOEBLAS_PART_SHARED_GATE);
        if (part == MOEBLAS_PART_ROUTER && router_) return router_->weights();
        return part == MOEBLAS_PART_SHARED_ROUTER && shared_gate_ ? shared_gate_->weights() : nullptr;
    }

    int64_t workspace_bytes(int64_t tokens) const {
        check_tokens(tokens, max_tokens_);
        if (tokens == 0) return 0;
        const auto scratch = [&](const auto& stage) { return stage ? stage->scratch_bytes(tokens) : 0; };
        return lay_out({}, tokens).scratch.offset +
               std::max({routed_.scratch_bytes(tokens), scratch(router_), scratch(shared_), scratch(shared_gate_)});
    }

    void run(const moeblas_layer_args& args, const moeblas_buffer& workspace, moeblas_stream stream) const {
        const int64_t tokens = args.tokens;
        const Address start = device_->memory.workspace(workspace, workspace_bytes(tokens), tokens);
        const TokenViews views = checked_token_views(device_->memory, args, hidden_, top_k_, !router_);
        require(views.ids || !views.routing_weights, "routing_weights must come with ids");
        const Operand chosen_ids = checked_choice(args.chosen_ids, Holds::kI32, "chosen_ids", tokens, views);
        const Operand chosen_weights =
            checked_choice(args.chosen_weights, Holds::kF32, "chosen_weights", tokens, views);
        check_apart(chosen_ids, {chosen_weights});
        CheckedStream checked(*device_, stream);
        if (tokens == 0) return;

        Workspace at = lay_out(start, tokens);
        if (chosen_ids) at.routing.ids = chosen_ids;
        if (chosen_weights) at.routing.weights = chosen_weights;
        MoeCall call{.tokens = tokens,
                     .ids = {views.ids, expert_map_.view(), map_size_},
                     .x = views.x,
                     .routing_weights = views.routing_weights,
                     .addend = views.addend,
                     .y = views.y};
        if (router_ && !views.ids) {
            router_->run(tokens, views.x, at.routing, at.scratch, checked.get());
            call.ids.ids = at.routing.ids;
            call.routing_weights = at.routing.weights;
        }
        if (shared_gate_) shared_gate_->run(tokens, views.x, at.gating, at.scratch, checked.get());
        if (shared_) {
            shared_->run({.tokens = tokens,
                          .x = views.x,
                          .routing_weights = at.gating.weights,
                          .addend = views.addend,
                          .y = at.shared},
                         at.scratch, checked.get());
            call.addend = at.shared;
        }
        routed_.run(call, at.scratch, checked.get());
    }

private:
    struct Workspace {
        RouterStage::Tables routing, gating;
        View shared;
        Address scratch;  // each stage's own, in turn
    };

    Operand checked_choice(const moeblas_view& view, Holds holds, const char* name, int64_t tokens,
                           const TokenViews& others) const {
        const Operand choice = device_->memory.optional_view(view, holds, tokens, top_k_, name);
        require(!choice || !others.ids, "{} is what the router chose, so it cannot come with ids", name);
        check_apart(choice, {others.x, others.addend, others.y});
        return choice;
    }

    Workspace lay_out(const Address& start, int64_t tokens) const {
        Carver carver(start);
        Workspace at;
        if (router_) at.routing = router_->tables(carver, tokens);
        if (shared_gate_) at.gating = shared_gate_->tables(carver, tokens);
        if (shared_) at.shared = carver.take_rows(tokens, hidden_, Element::kF32);
        at.scratch = carver.rest();
        return at;
    }

    DeviceRef device_;
    int64_t hidden_;
    int32_t top_k_;
    int64_t max_tokens_;
    ExpertStage routed_;
    DeviceTable expert_map_;
    int64_t map_size_;
    std::optional<ExpertStage> shared_;
    std::optional<RouterStage> router_, shared_gate_;
    std::string kernels_;
};

}  // namespace
}  // namespace moeblas::impl

using namespace moeblas::impl;

struct moeblas_layer {
    ComposedLayer composed;
};

moeblas_status moeblas_layer_create(moeblas_device* device, const moeblas_layer_desc* desc,
                                    const moeblas_layer_options* options, moeblas_layer** layer) {
    return guard(__func__, [&] {
        deref(layer, "layer") = nullptr;
        *layer =
            new moeblas_layer{{checked_device(device), checked_layer(desc), read_optional_struct(options, "options")}};
    });
}

void moeblas_layer_destroy(moeblas_layer* layer) { delete layer; }

moeblas_status moeblas_layer_workspace(const moeblas_layer* layer, int64_t tokens, int64_t* bytes) {
    return guard(__func__,
                 [&] { deref(bytes, "bytes") = with_slack(deref(layer, "layer").composed.workspace_bytes(tokens)); });
}

const char* moeblas_layer_kernels(const moeblas_layer* layer) {
    return layer != nullptr ? layer->composed.kernels().c_str() : "";
}

moeblas_status moeblas_layer_run(const moeblas_layer* layer, const moeblas_layer_args* args, moeblas_buffer workspace,
                                 moeblas_stream stream) {
    return guard(__func__, [&] { deref(layer, "layer").composed.run(read_struct(args, "args"), workspace, stream); });
}

const moeblas_weights* moeblas_layer_weights(const moeblas_layer* layer, moeblas_layer_part part) {
    return layer != nullptr ? layer->composed.weights(part) : nullptr;
}
