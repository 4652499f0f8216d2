// Two CUDA cards for a machine that has none. Preloaded, this is a ggml back end named CUDA, and it stands between the
// plug-in and the library, so that both compute on the CPU. Their launches go to one stream, which a capture records
// and a graph replays. It aborts on what a real card would punish:
//
//     ggml's kernels reading packed weights, which are noise here
//     a capture within a capture, or a wait within one
//     a launch on another stream, or by weights or in a workspace that has been freed
#include <dlfcn.h>
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "moeblas/moeblas.hpp"

#define REAL(function) \
    reinterpret_cast<decltype(&(function))>(dlsym(dlopen("libmoeblas.so.0", RTLD_LAZY | RTLD_NOLOAD), #function))

struct moeblas_graph {
    std::vector<std::function<void()>> launches;
};

// It has no slots.
struct moeblas_cache {
    std::vector<moeblas::Layer> layers;
    int64_t bytes;
};

namespace {

struct Stream {
    moeblas_graph* capture = nullptr;

    void launch(const std::function<void()>& kernel) const {
        capture != nullptr ? capture->launches.push_back(kernel) : kernel();
    }
};

// Each object that exists, with a number that no other has had.
std::map<const void*, int64_t>& alive() {
    static auto& objects = *new std::map<const void*, int64_t>;
    return objects;
}

void note_birth(const void* object) {
    static int64_t births = 0;
    alive()[object] = ++births;
}

std::set<const void*>& streams() {
    static auto& all = *new std::set<const void*>;
    return all;
}

struct Context {
    int card;
    std::array<std::unique_ptr<Stream>, 128> made_on_first_use;
    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
    std::map<const ggml_tensor*, std::string> last_seen;

    Stream& stream() {
        auto& stream = made_on_first_use[5 + 8 * card];
        if (!stream) streams().insert((stream = std::make_unique<Stream>()).get());
        return *stream;
    }
};

Context& context_of(ggml_backend_t backend) { return *static_cast<Context*>(backend->context); }

struct Card {
    std::string name;
    ggml_backend_device device;
    ggml_backend_buffer_type type;
};
extern std::array<Card, 2> cards;

Card& card_of(ggml_backend_dev_t device) { return *static_cast<Card*>(device->context); }

// As ggml's CUDA back end does, it would capture any nodes that it has just seen.
ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
    Context& context = context_of(backend);
    const bool capturing = context.stream().capture != nullptr;
    // A launch has copies of its arguments.
    const auto copies = std::make_shared<std::deque<ggml_tensor>>();
    std::vector<ggml_tensor*> nodes;
    std::string seen;
    for (int index = 0; index < graph->n_nodes; ++index) {
        ggml_tensor& node = copies->emplace_back(*graph->nodes[index]);
        seen.append(reinterpret_cast<const char*>(&node), sizeof(node));
        if (ggml_is_empty(&node) || ggml_op_is_empty(node.op) || (node.flags & GGML_TENSOR_FLAG_COMPUTE) == 0) continue;
        GGML_ASSERT(!capturing || node.op != GGML_OP_MUL_MAT_ID || node.ne[2] <= 4);
        for (ggml_tensor*& source : node.src) {
            if (source == nullptr) continue;
            if (source->buffer->buft != &cards.at(context.card).type)
                GGML_ABORT("%s reads %s in %s", node.name, source->name, ggml_backend_buffer_name(source->buffer));
            source = &copies->emplace_back(*source);
        }
        nodes.push_back(&node);
    }
    GGML_ASSERT(std::exchange(context.last_seen[graph->nodes[0]], seen) != seen || !capturing);
    context.stream().launch([copies, nodes, cpu = context.cpu]() mutable {
        // One at a time, so that the CPU fuses none.
        for (ggml_tensor*& node : nodes) {
            uint32_t unused = 0;
            ggml_cgraph one{.n_nodes = 1, .nodes = &node, .visited_hash_set = {1, &unused}};
            GGML_ASSERT(ggml_backend_graph_compute(cpu, &one) == GGML_STATUS_SUCCESS);
        }
    });
    return GGML_STATUS_SUCCESS;
}

ggml_backend_t start(ggml_backend_dev_t device, const char* /*parameters*/) {
    static ggml_guid guid = {'s', 't', 'a', 'n', 'd', '-', 'i', 'n'};
    const ggml_backend_i table{
        .get_name = [](ggml_backend_t backend) { return card_of(backend->device).name.c_str(); },
        .free =
            [](ggml_backend_t backend) {
                streams().erase(&context_of(backend).stream());
                ggml_backend_free(context_of(backend).cpu);
                delete &context_of(backend);
                delete backend;
            },
        .synchronize = [](ggml_backend_t backend) { GGML_ASSERT(context_of(backend).stream().capture == nullptr); },
        .graph_compute = compute,
        .graph_optimize = [](ggml_backend_t, ggml_cgraph* graph,
                             ggml_backend_graph_optimize_params*) { GGML_ASSERT(graph->n_nodes > 0); },
    };
    auto* context = new Context{static_cast<int>(&card_of(device) - cards.data())};
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(context->cpu->device);
    reinterpret_cast<ggml_backend_set_n_threads_t>(
        ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads"))(context->cpu, 1);
    return new ggml_backend{&guid, table, device, context};
}

// The CPU's memory, under a type that is not the host's.
ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t bytes) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), bytes + 128);
    buffer->buft = type;
    buffer->iface.get_base = [](ggml_backend_buffer_t self) {
        return reinterpret_cast<void*>(GGML_PAD(reinterpret_cast<uintptr_t>(self->context), 128));
    };
    buffer->iface.clear = [](ggml_backend_buffer_t self, uint8_t value) {
        std::memset(self->iface.get_base(self), value, self->size);
    };
    buffer->size = bytes;
    return buffer;
}

ggml_backend_reg registry{
    GGML_BACKEND_API_VERSION,
    {.get_name = [](ggml_backend_reg_t) { return "CUDA"; },
     .get_device_count = [](ggml_backend_reg_t) { return cards.size(); },
     .get_device = [](ggml_backend_reg_t, size_t index) { return &cards.at(index).device; },
     .get_proc_address = [](ggml_backend_reg_t, const char* name) -> void* {
         static std::array<ggml_backend_feature, 2> features = {{{"USE_GRAPHS", "1"}}};
         const ggml_backend_get_features_t list = [](ggml_backend_reg_t) { return features.data(); };
         return std::strcmp(name, "ggml_backend_get_features") == 0 ? reinterpret_cast<void*>(list) : nullptr;
     }}};

Card make_card(size_t index) noexcept {
    const auto name = [](ggml_backend_dev_t device) { return card_of(device).name.c_str(); };
    const ggml_backend_device_i device{
        .get_name = name,
        .get_description = name,
        .get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = size_t{8} << 30; },
        .get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; },
        .get_props =
            [](ggml_backend_dev_t self, ggml_backend_dev_props* properties) {
                const char* own = card_of(self).name.c_str();
                *properties = {own, own, size_t{8} << 30, size_t{8} << 30, GGML_BACKEND_DEVICE_TYPE_GPU, own};
                properties->caps.mmap_support = true;
            },
        .init_backend = start,
        .get_buffer_type = [](ggml_backend_dev_t self) { return &card_of(self).type; },
        .supports_op =
            [](ggml_backend_dev_t, const ggml_tensor* node) {
                return ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), node);
            },
        .supports_buft = [](ggml_backend_dev_t self,
                            ggml_backend_buffer_type_t type) { return type == &card_of(self).type; },
    };
    const ggml_backend_buffer_type_i type{
        .get_name = [](ggml_backend_buffer_type_t self) { return card_of(self->device).name.c_str(); },
        .alloc_buffer = allocate,
        .get_alignment = [](ggml_backend_buffer_type_t) -> size_t { return 128; }};
    return {"CUDA" + std::to_string(index), {device, &registry, &cards[index]}, {type, &cards[index].device}};
}

std::array<Card, 2> cards = {make_card(0), make_card(1)};
[[maybe_unused]] const bool kRegistered = (ggml_backend_register(&registry), true);

// A call on one of the cards' streams becomes a launch. Any other is the CPU's.
template <class Plan, class Args>
moeblas_status launch(moeblas_status (*call)(const Plan*, const Args*, moeblas_buffer, moeblas_stream),
                      const Plan* plan, const Args* args, moeblas_buffer workspace, moeblas_stream stream,
                      std::vector<const void*> used) {
    GGML_ASSERT(stream != nullptr);
    if (!streams().contains(stream)) return call(plan, args, workspace, stream);
    used.push_back(workspace.data);
    std::map<const void*, int64_t> births;
    for (const void* object : used) births[object] = object != nullptr ? alive().at(object) : 0;
    static_cast<Stream*>(stream)->launch([=, copy = *args] {
        for (const auto& [object, birth] : births) GGML_ASSERT(object == nullptr || alive()[object] == birth);
        if (call(plan, &copy, workspace, nullptr) != MOEBLAS_OK) GGML_ABORT("%s", moeblas_last_error());
    });
    return MOEBLAS_OK;
}

// Experts and columns.
std::map<const moeblas_plan*, std::pair<int64_t, int64_t>>& router_sizes() {
    static std::map<const moeblas_plan*, std::pair<int64_t, int64_t>> sizes;
    return sizes;
}

moeblas_status route_on_cpu(const moeblas_plan* plan, const moeblas_router_args* args, moeblas_buffer workspace,
                            moeblas_stream stream) {
    const auto [experts, hidden] = router_sizes().at(plan);
    const auto floats = [](const moeblas_view& view) { return static_cast<const float*>(view.data); };
    GGML_ASSERT(args->matrix.type == MOEBLAS_F32);
    std::vector<float> logits(args->tokens * experts);
    for (int64_t at = 0; at < std::ssize(logits); ++at) {
        const float* x = floats(args->x) + at / experts * args->x.stride;
        logits[at] =
            static_cast<float>(std::inner_product(x, x + hidden, floats(args->matrix) + at % experts * hidden,
                                                  args->bias.data != nullptr ? floats(args->bias)[at % experts] : 0.0));
    }
    const auto route = moeblas::sized(moeblas_route_args{.tokens = args->tokens,
                                                         .logits = moeblas::view(logits),
                                                         .selection_bias = args->selection_bias,
                                                         .ids = args->ids,
                                                         .weights = args->weights});
    return moeblas_route(plan, &route, workspace, stream);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the driver's names
MOEBLAS_API int cuDeviceGet(int* device, int index) { return *device = index, 0; }

MOEBLAS_API int cuDeviceGetAttribute(int* value, int attribute, int device) {
    return *value = attribute == 102 && (device == 0 || std::getenv("STAND_IN_OLD_SECOND_CARD") == nullptr) ? 1 : 0, 0;
}
// NOLINTEND(readability-identifier-naming)

moeblas_status moeblas_device_open(const char* name, const moeblas_device_options* options, moeblas_device** device) {
    const moeblas_device_options one_thread{sizeof(one_thread), 1};
    const bool is_card = std::string_view(name).starts_with("cuda:");
    return REAL(moeblas_device_open)(is_card ? "cpu" : name, is_card ? &one_thread : options, device);
}

moeblas_status moeblas_buffer_allocate(moeblas_device* device, int64_t bytes, moeblas_buffer* buffer) {
    const moeblas_status status = REAL(moeblas_buffer_allocate)(device, bytes, buffer);
    note_birth(buffer->data);
    return status;
}

void moeblas_buffer_free(moeblas_device* device, moeblas_buffer buffer) {
    alive().erase(buffer.data);
    REAL(moeblas_buffer_free)(device, buffer);
}

// More than the file's bytes, as real packing may take.
moeblas_status moeblas_weights_size(moeblas_device* /*device*/, const moeblas_tensor* tensor, int64_t* bytes) {
    *bytes = tensor->experts * (tensor->rows + 3) * tensor->row_stride;
    return MOEBLAS_OK;
}

moeblas_status moeblas_weights_create_in(moeblas_device* device, const moeblas_tensor* tensor, moeblas_buffer memory,
                                         moeblas_weights** weights) {
    int64_t bytes = 0;
    moeblas_weights_size(device, tensor, &bytes);
    std::byte* start = static_cast<std::byte*>(memory.data) + memory.offset;
    GGML_ASSERT(bytes <= memory.bytes && reinterpret_cast<uintptr_t>(start) % MOEBLAS_WEIGHTS_ALIGNMENT == 0);
    std::memset(start, 0x7e, bytes);
    const moeblas_status status = moeblas_weights_create(device, tensor, nullptr, weights);
    note_birth(*weights);
    return status;
}

void moeblas_weights_destroy(moeblas_weights* weights) {
    alive().erase(weights);
    REAL(moeblas_weights_destroy)(weights);
}

moeblas_status moeblas_gemms(int64_t count, const moeblas_plan* const* plans, const moeblas_gemm_args* const* args,
                             moeblas_buffer workspace, moeblas_stream stream) {
    if (!streams().contains(stream)) return REAL(moeblas_gemms)(count, plans, args, workspace, stream);
    for (int64_t index = count; index-- > 0;)  // a card may run them in any order
        launch(moeblas_gemm, plans[index], args[index], workspace, stream, {args[index]->weights});
    return MOEBLAS_OK;
}

// The plan is that of a route, and the logits are made here.
moeblas_status moeblas_plan_router(moeblas_device* device, const moeblas_router_desc* desc, moeblas_plan** plan) {
    const moeblas_status status = moeblas_plan_route(device, desc->routing, plan);
    router_sizes()[*plan] = {desc->routing->experts, desc->hidden};
    return status;
}

moeblas_status moeblas_router(const moeblas_plan* plan, const moeblas_router_args* args, moeblas_buffer workspace,
                              moeblas_stream stream) {
    return launch(route_on_cpu, plan, args, workspace, stream, {});
}

moeblas_status moeblas_sort(const moeblas_plan* plan, const moeblas_sort_args* args, moeblas_buffer workspace,
                            moeblas_stream stream) {
    return launch(REAL(moeblas_sort), plan, args, workspace, stream, {args->offsets.data});
}

moeblas_status moeblas_moe_gemm(const moeblas_plan* plan, const moeblas_moe_gemm_args* args, moeblas_buffer workspace,
                                moeblas_stream stream) {
    return launch(REAL(moeblas_moe_gemm), plan, args, workspace, stream, {args->weights, args->offsets.data});
}

moeblas_status moeblas_moe(const moeblas_plan* plan, const moeblas_moe_args* args, moeblas_buffer workspace,
                           moeblas_stream stream) {
    return launch(REAL(moeblas_moe), plan, args, workspace, stream, {args->gate, args->up, args->down});
}

moeblas_status moeblas_cache_create(moeblas_device* /*card*/, const moeblas_cache_desc* desc, moeblas_cache** cache) {
    const auto borrow = moeblas::sized(moeblas_weights_options{.borrow = 1});
    const moeblas::Device cpu("cuda:0");
    *cache = new moeblas_cache{{}, desc->bytes};
    for (const moeblas_layer_desc* layer : std::span(desc->layers, desc->layer_count)) {
        const moeblas_layer_options options{0, desc->max_tokens, desc->precision, &borrow};
        note_birth((*cache)->layers.emplace_back(cpu, *layer, options).get());
    }
    return MOEBLAS_OK;
}

void moeblas_cache_destroy(moeblas_cache* cache) {
    for (const moeblas::Layer& layer : cache->layers) alive().erase(layer.get());
    delete cache;
}

const moeblas_layer* moeblas_cache_layer(const moeblas_cache* cache, int64_t index) {
    return cache->layers.at(index).get();
}

// One slot for each layer, which share the bytes that were asked for, and one pair that missed.
moeblas_status moeblas_cache_describe(const moeblas_cache* cache, moeblas_cache_statistics* statistics) {
    const int64_t layers = std::ssize(cache->layers);
    *statistics = {sizeof(*statistics), layers, cache->bytes / layers, 1, 1, 1};
    return MOEBLAS_OK;
}

moeblas_status moeblas_layer_run(const moeblas_layer* layer, const moeblas_layer_args* args, moeblas_buffer workspace,
                                 moeblas_stream stream) {
    return launch(REAL(moeblas_layer_run), layer, args, workspace, stream, {layer});
}

moeblas_status moeblas_graph_capture(moeblas_device* /*device*/, moeblas_work work, void* data, moeblas_stream stream,
                                     moeblas_graph** graph) {
    GGML_ASSERT(streams().contains(stream));
    moeblas_graph*& capture = static_cast<Stream*>(stream)->capture;
    GGML_ASSERT(std::exchange(capture, new moeblas_graph) == nullptr);
    GGML_ASSERT(work(data, stream) == MOEBLAS_OK);
    *graph = std::exchange(capture, nullptr);
    return MOEBLAS_OK;
}

moeblas_status moeblas_graph_launch(const moeblas_graph* graph, moeblas_stream stream) {
    GGML_ASSERT(streams().contains(stream));
    for (const auto& kernel : graph->launches) static_cast<Stream*>(stream)->launch(kernel);
    return MOEBLAS_OK;
}

void moeblas_graph_destroy(moeblas_graph* graph) { delete graph; }
