// The card's side of an expert cache's messages.
//
// Tile: a few blocks stride over the rows, a thread taking 8 values at a time.
// Data: the channel is pinned host memory, so its loads and stores cross the link. A side writes its payload, fences,
//   and only then writes the number that the other side polls.
// Bound: by the link's latency for few tokens, and by its rate for many.
//
// Only the first block to arrive polls the host: with 32 polling, uploads ran at a tenth of their rate. The others wait
// for that one, which is running, so the blocks need not be resident together.
#include "cuda/kernels/ptx/vec8.cuh"
#include "cuda/offload/params.hpp"

namespace moeblas::impl::cuda {
namespace {

template <class T>
MOEBLAS_DEVICE volatile T& fresh(T& value) {
    return value;
}

// Calls body(row, column, values left in the row).
template <class Body>
MOEBLAS_DEVICE void for_vectors(const Exchange& exchange, int rows, const Body& body) {
    const int per_row = ceil_div(exchange.hidden, 8);
    for (int64_t at = blockIdx.x * kExchangeThreads + threadIdx.x; at < int64_t{rows} * per_row;
         at += gridDim.x * kExchangeThreads) {
        const int column = at % per_row * 8;
        body(at / per_row, column, exchange.hidden - column);
    }
}

__global__ __launch_bounds__(kExchangeThreads) void post_request(const __grid_constant__ Exchange exchange) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Channel& channel = exchange.channel;
    const uint32_t request = fresh(channel.progress->requests) + 1;
    const int pairs = exchange.tokens * exchange.top_k;
    const auto expert_of = [&](int pair) {
        return exchange.ids.expert(pair / exchange.top_k, pair % exchange.top_k, exchange.experts);
    };
    // Each block looks at every pair, and so all agree.
    bool missed = false;
    for (int pair = threadIdx.x; pair < pairs && !missed; pair += kExchangeThreads) {
        const int expert = expert_of(pair);
        missed = expert >= 0 && channel.present[exchange.first_entry + expert] < 0;
    }
    missed = __syncthreads_or(missed);

    for (int pair = blockIdx.x * kExchangeThreads + threadIdx.x; pair < pairs; pair += gridDim.x * kExchangeThreads) {
        const int expert = expert_of(pair);
        if (exchange.resolved_ids != nullptr) exchange.resolved_ids[pair] = expert;
        if (expert >= 0) atomicAdd(channel.uses + exchange.first_entry + expert, 1U);
        if (!missed) continue;
        const View& weights = exchange.routing_weights;
        channel.ids[pair] = expert;
        channel.routing_weights[pair] =
            weights ? weights.row<const float>(pair / exchange.top_k)[pair % exchange.top_k] : 1;
    }
    if (missed) {
        for_vectors(exchange, exchange.tokens, [&](int64_t token, int column, int count) {
            store_vec8(channel.x, token, column, count, load_vec8(exchange.x, token, column, count));
        });
    }
    if (gridDim.x > 1) missed ? __threadfence_system() : __threadfence();
    __syncthreads();
    // The last block to get here speaks for all. The count wraps to 0 for the next call.
    if (gridDim.x > 1) {
        uint32_t* done = &channel.progress->blocks_done;
        if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(done, gridDim.x - 1) == gridDim.x - 1)) return;
        __threadfence();
    }

    const auto report_uses = [&] {
        for (int entry = exchange.first_entry + threadIdx.x; entry < exchange.first_entry + exchange.experts;
             entry += kExchangeThreads) {
            channel.reported_uses[entry] = fresh(channel.uses[entry]);
        }
    };
    // A prompt's own counts decide what its uploads evict. A token's can wait.
    if (exchange.streams) report_uses(), __syncthreads();
    if (threadIdx.x == 0) channel.progress->is_waiting = missed;
    if (threadIdx.x == 0 && missed) {
        channel.mailbox->layer = exchange.layer;
        channel.mailbox->tokens = exchange.tokens;
        channel.mailbox->streams = exchange.streams;
        asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(&channel.mailbox->request), "r"(request) : "memory");
        channel.progress->requests = request;
    }
    if (!exchange.streams) report_uses();
}

struct Reply {
    uint32_t request;
    int32_t changes, sums, closed;
};
static_assert(offsetof(Mailbox, closed) - offsetof(Mailbox, reply) == offsetof(Reply, closed));

// One load takes the whole reply, which lies in one cache line, across the link.
MOEBLAS_DEVICE Reply await_reply(const Mailbox& mailbox, uint32_t request) {
    for (Reply reply{};;) {
        asm volatile("ld.acquire.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(reply.request), "=r"(reply.changes), "=r"(reply.sums), "=r"(reply.closed)
                     : "l"(&mailbox.reply)
                     : "memory");
        if (reply.request == request) return reply;
        if (reply.closed != 0) return {};
    }
}

__global__ __launch_bounds__(kExchangeThreads) void collect_reply(const __grid_constant__ Exchange exchange) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Channel& channel = exchange.channel;
    Progress& progress = *channel.progress;
    const uint32_t request = fresh(progress.requests);
    if (fresh(progress.is_waiting) == 0) return;
    __shared__ Reply shared;
    if (threadIdx.x == 0) {
        if (gridDim.x == 1 || atomicExch(&progress.polled, request) != request) {
            shared = await_reply(*channel.mailbox, request);
            fresh(progress.sums) = shared.sums;
            if (gridDim.x > 1) __threadfence();
            fresh(progress.answered) = request;
        } else {
            while (fresh(progress.answered) != request) __nanosleep(100);
            __threadfence_system();
            shared = {.sums = fresh(progress.sums)};
        }
    }
    __syncthreads();
    const Reply reply = shared;

    // Asked for now, so that it crosses the link together with the sums.
    Change change = threadIdx.x < reply.changes ? channel.changes[threadIdx.x] : Change{};
    for_vectors(exchange, exchange.y ? reply.sums : 0, [&](int64_t row, int column, int count) {
        const int64_t token = exchange.streams ? channel.summed_tokens[row] : row;
        Vec8 sum = load_vec8(channel.sum, row, column, count);
        const Vec8 own = load_vec8(exchange.y, token, column, count);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum.values[i] += own.values[i];
        store_vec8(exchange.y, token, column, count, sum);
    });
    for (int at = threadIdx.x; at < reply.changes; at += kExchangeThreads) {
        if (at != threadIdx.x) change = channel.changes[at];
        channel.present[change.entry] = change.expert;
        channel.places[change.entry] = change.place;
    }
}

}  // namespace

Kernel<Exchange> post_kernel() { return {post_request}; }
Kernel<Exchange> collect_kernel() { return {collect_reply}; }

}  // namespace moeblas::impl::cuda
