#include "stand_in.hpp"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "api/handles.hpp"
#include "backend/interop.hpp"
#include "backend/link.hpp"
#include "base/small_floats.hpp"

namespace moeblas::impl {
namespace {

using test::Troubles;

class StreamThread {
public:
    StreamThread() = default;
    StreamThread(const StreamThread&) = delete;
    ~StreamThread() {
        launch(nullptr);
        thread_.join();
    }

    void launch(std::function<void()> kernel) {
        const std::scoped_lock lock(mutex_);
        kernels_.push_back(std::move(kernel));
        changed_.notify_all();
    }
    void wait() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return kernels_.empty(); });
    }

private:
    void run() {
        for (std::unique_lock lock(mutex_);; kernels_.pop_front(), changed_.notify_all()) {
            changed_.wait(lock, [&] { return !kernels_.empty(); });
            const std::function<void()>& kernel = kernels_.front();
            if (!kernel) return;
            lock.unlock();
            kernel();
            lock.lock();
        }
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::function<void()>> kernels_;
    std::thread thread_{[this] { run(); }};
};

float load_value(const View& view, int64_t row, int64_t column) {
    if (!view) return 0;
    return view.element == Element::kF32 ? view.row<float>(row)[column]
                                         : bf16_to_float(view.row<uint16_t>(row)[column]);
}

void write_sum(const Exchange& exchange, const View& first, int64_t first_row, const View& second, const View& to,
               int64_t row) {
    for (int64_t column = 0; column < exchange.hidden; ++column) {
        const float sum = load_value(first, first_row, column) + load_value(second, row, column);
        if (to.element == Element::kF32) to.row<float>(row)[column] = sum;
        if (to.element != Element::kF32) to.row<uint16_t>(row)[column] = float_to_bf16(sum);
    }
}

void post_request(const Exchange& exchange) {
    const Channel& channel = exchange.channel;
    const int32_t top_k = exchange.top_k, pairs = exchange.tokens * top_k;
    bool missed = false;
    for (int32_t pair = 0; pair < pairs; ++pair) {
        const int32_t expert = exchange.ids.expert(pair / top_k, pair % top_k, exchange.experts);
        if (exchange.resolved_ids != nullptr) exchange.resolved_ids[pair] = expert;
        if (expert < 0) continue;
        const int32_t entry = exchange.first_entry + expert;
        std::atomic_ref(channel.reported_uses[entry]).store(++channel.uses[entry], std::memory_order_relaxed);
        missed = missed || channel.present[entry] < 0;
    }
    channel.progress->is_waiting = missed ? 1 : 0;
    if (!missed) return;
    for (int32_t pair = 0; pair < pairs; ++pair) {
        channel.ids[pair] = exchange.ids.expert(pair / top_k, pair % top_k, exchange.experts);
        channel.routing_weights[pair] =
            exchange.routing_weights ? load_value(exchange.routing_weights, pair / top_k, pair % top_k) : 1;
    }
    for (int32_t token = 0; token < exchange.tokens; ++token)
        write_sum(exchange, exchange.x, token, {}, channel.x, token);
    channel.mailbox->layer = exchange.layer;
    channel.mailbox->tokens = exchange.tokens;
    channel.mailbox->streams = exchange.streams ? 1 : 0;
    std::atomic_ref(channel.mailbox->request).store(++channel.progress->requests, std::memory_order_release);
}

void collect_reply(const Exchange& exchange) {
    const Channel& channel = exchange.channel;
    if (channel.progress->is_waiting == 0) return;
    while (std::atomic_ref(channel.mailbox->reply).load(std::memory_order_acquire) != channel.progress->requests)
        std::this_thread::sleep_for(std::chrono::microseconds(20));
    for (const Change& change : std::span(channel.changes, channel.mailbox->changes)) {
        channel.present[change.entry] = change.expert;
        channel.places[change.entry] = change.place;
    }
    for (int32_t row = 0; exchange.y && row < channel.mailbox->sums; ++row)
        write_sum(exchange, channel.sum, row, exchange.y, exchange.y,
                  exchange.streams ? channel.summed_tokens[row] : row);
}

// In a slot, an expert's rows are as its file has them.
struct Scattered final : Weights {
    Scattered(const HostTensor& like, Address start, const int64_t* table)
        : tensor(like), first(start), places(table) {}
    int64_t bytes() const override { return 0; }
    void unpack(const MutableHostTensor& /*to*/) const override { std::abort(); }
    void dequantize(int64_t /*first*/, int64_t /*count*/, const View& /*to*/, Stream /*stream*/) const override {
        std::abort();
    }

    HostTensor tensor;
    Address first;
    const int64_t* places;
};

int64_t expert_bytes(const HostTensor& tensor) { return tensor.shape.rows * tensor.codec.bytes(tensor.shape.columns); }

class StandInLink final : public Link {
public:
    StandInLink(StreamThread& stream, Troubles& troubles) : stream_(stream), troubles_(troubles) {}

    std::byte* allocate_shared(int64_t bytes) override {
        return reinterpret_cast<std::byte*>(shared_.emplace_back(ceil_div(bytes, sizeof(Mailbox))).data());
    }
    void pin(std::span<const HostTensor> /*tensors*/) noexcept override {}
    bool prepare(const HostTensor& tensor) override { return tensor.layout != kUint2Direct; }
    std::unique_ptr<Weights> scattered(const HostTensor& tensor, Address first, const int64_t* places) override {
        return std::make_unique<Scattered>(tensor, first, places);
    }

    void upload(int lane, std::span<const Transfer> transfers) override {
        if (transfers.size() > kLaneTransfers) std::abort();
        for (const Transfer& transfer : transfers) upload_one(lane, *transfer.tensor, transfer.expert, transfer.to);
    }
    void upload_one(int lane, const HostTensor& tensor, int64_t expert, Address to) {
        std::memset(to.pointer(), 0x7e, expert_bytes(tensor));
        lanes_.at(lane).emplace_back([=] {
            const int64_t row_bytes = tensor.codec.bytes(tensor.shape.columns);
            for (int64_t row = 0; row < tensor.shape.rows; ++row)
                std::memcpy(to.pointer() + row * row_bytes, tensor.row(expert, row), row_bytes);
        });
    }
    void finish(int lane, bool /*urgent*/) override {
        const auto copies = std::exchange(lanes_.at(lane), {});
        std::this_thread::sleep_for(troubles_.upload_delay.load());
        while (troubles_.uploads_stall) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        if (troubles_.uploads_fail) throw std::runtime_error("the link is down");
        for (const auto& copy : copies) copy();
    }

    void post(const Exchange& exchange, Stream /*stream*/) const override {
        stream_.launch([=] { post_request(exchange); });
    }
    void collect(const Exchange& exchange, Stream /*stream*/) const override {
        stream_.launch([=] { collect_reply(exchange); });
    }
    bool is_capturing(Stream /*stream*/) const override { return troubles_.captures; }

private:
    StreamThread& stream_;
    Troubles& troubles_;
    std::list<std::vector<Mailbox>> shared_;
    std::array<std::vector<std::function<void()>>, kLanes> lanes_;
};

// The CPU's plan, whose calls go through `around`.
template <class Call>
class WrappedPlan final : public Plan<Call> {
public:
    using Run = std::function<void(const Call&)>;
    using Around = std::function<void(const Call&, const Run&)>;
    WrappedPlan(std::unique_ptr<Plan<Call>> plan, Around around) : plan_(std::move(plan)), around_(std::move(around)) {}

    int64_t workspace_bytes(int64_t tokens) const override { return plan_->workspace_bytes(tokens); }
    std::string kernels() const override { return plan_->kernels(); }
    void run(const Call& call, Address workspace, Stream /*stream*/) const override {
        around_(call, [=, this](const Call& changed) { plan_->run(changed, workspace, nullptr); });
    }

private:
    std::unique_ptr<Plan<Call>> plan_;
    Around around_;
};

// With a stream it is the card, and without one the host.
class StandIn final : public Device, public Interop {
public:
    StandIn(Troubles& troubles, bool is_card)
        : troubles_(troubles), stream_(is_card ? std::make_unique<StreamThread>() : nullptr) {}

    DeviceInfo info() const override {
        DeviceInfo info = cpu().info();
        if (stream_) info.addresses = Addresses::kDevicePointers;
        return info;
    }
    void* allocate(int64_t bytes) override { return cpu().allocate(bytes); }
    void free(void* base) noexcept override { wait(nullptr), cpu().free(base); }
    void write(Address to, const void* from, int64_t bytes) override { wait(nullptr), cpu().write(to, from, bytes); }
    void read(Address from, void* to, int64_t bytes) override { wait(nullptr), cpu().read(from, to, bytes); }
    void wait(Stream /*stream*/) override {
        if (stream_) stream_->wait();
    }
    std::unique_ptr<Weights> pack(const HostTensor& tensor, const PackOptions& options) override {
        return cpu().pack(tensor, options);
    }

    std::unique_ptr<Plan<GemmCall>> plan(const GemmProblem& problem) override { return in_stream(cpu().plan(problem)); }
    std::unique_ptr<Plan<RouteCall>> plan(const Router& router) override { return in_stream(cpu().plan(router)); }
    std::unique_ptr<Plan<SortCall>> plan(const SortProblem& problem) override { return in_stream(cpu().plan(problem)); }
    std::unique_ptr<Plan<MoeGemmCall>> plan(const MoeGemmProblem& problem) override {
        return in_stream(cpu().plan(problem));
    }
    std::unique_ptr<Plan<MoeCall>> plan(const MoeProblem& problem) override {
        auto plan =
            std::make_unique<WrappedPlan<MoeCall>>(cpu().plan(problem), [=, this](const MoeCall& call, auto run) {
                if (stream_) return run_from_slots(problem, call, run);
                std::this_thread::sleep_for(troubles_.host_delay.load());
                if (troubles_.host_fails) throw std::runtime_error("the host broke down");
                run(call);
            });
        return stream_ ? in_stream<MoeCall>(std::move(plan)) : std::move(plan);
    }
    Ceilings measure_ceilings() override { std::abort(); }
    void measure_time(const std::function<void(Stream)>& /*work*/, std::span<double> /*seconds*/) override {
        std::abort();
    }

    Interop* interop() override { return this; }
    int64_t packed_bytes(const Layout& layout, const Shape& shape) const override {
        return shape.experts * shape.rows * shape.columns * (layout.bits + 4) / 8;
    }
    std::unique_ptr<Weights> pack_into(const HostTensor& /*tensor*/, Address /*memory*/) override { std::abort(); }
    std::unique_ptr<Graph> capture(Stream /*stream*/, const std::function<void(Stream)>& /*work*/) override {
        std::abort();
    }
    std::unique_ptr<Link> open_link() override { return std::make_unique<StandInLink>(*stream_, troubles_); }

private:
    Device& cpu() const { return *cpu_.get()->open->backend; }

    template <class Call>
    std::unique_ptr<Plan<Call>> in_stream(std::unique_ptr<Plan<Call>> plan) {
        return std::make_unique<WrappedPlan<Call>>(
            std::move(plan), [this](const Call& call, auto run) { stream_->launch([=] { run(call); }); });
    }

    // Reads the slots of the experts that the call names, and no others.
    void run_from_slots(const MoeProblem& problem, MoeCall call, const WrappedPlan<MoeCall>::Run& run) const {
        std::list<std::vector<std::byte>> stacks;
        std::list<std::unique_ptr<Weights>> borrowed;
        for (Projection* projection : {&call.gate, &call.up, &call.down}) {
            const auto* slots = dynamic_cast<const Scattered*>(projection->weights);
            if (slots == nullptr) continue;
            HostTensor tensor = slots->tensor;
            tensor.row_stride = tensor.codec.bytes(tensor.shape.columns);
            tensor.expert_stride = expert_bytes(tensor);
            std::byte* stack = stacks.emplace_back(problem.experts * tensor.expert_stride).data();
            tensor.data = stack;
            for (int64_t pair = 0; pair < call.tokens * problem.top_k; ++pair) {
                const auto slot = static_cast<int32_t>(pair % problem.top_k);
                const int32_t expert = call.ids.expert(pair / problem.top_k, slot, problem.experts);
                if (expert < 0) continue;
                std::memcpy(stack + expert * tensor.expert_stride, slots->first.pointer() + slots->places[expert],
                            tensor.expert_stride);
            }
            projection->weights = borrowed.emplace_back(cpu().pack(tensor, {.borrow = true})).get();
        }
        run(call);
    }

    Troubles& troubles_;
    moeblas::Device cpu_{"cpu", {.threads = 1}};
    std::unique_ptr<StreamThread> stream_;
};

moeblas::Device open_stand_in(Troubles& troubles, bool is_card) {
    auto device = std::make_unique<StandIn>(troubles, is_card);
    const DeviceInfo info = device->info();
    return moeblas::Device(new moeblas_device{std::make_shared<OpenDevice>(OpenDevice{std::move(device), info})});
}

}  // namespace
}  // namespace moeblas::impl

moeblas::Device moeblas::test::stand_in_card(Troubles& troubles) { return impl::open_stand_in(troubles, true); }
moeblas::Device moeblas::test::stand_in_host(Troubles& troubles) { return impl::open_stand_in(troubles, false); }
