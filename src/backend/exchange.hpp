// The messages between a card and the host's side of an expert cache. Plain data, so that kernels can take them.
// src/offload/expert_cache.hpp explains the exchange.
#pragma once

#include "backend/operands.hpp"

namespace moeblas::impl {

// The head of the memory that both sides see. Each side writes its own cache line, and its number last.
struct Mailbox {
    alignas(128) uint32_t request;  // counts up from 1
    int32_t layer, tokens;
    int32_t streams;  // the card multiplies only after the reply, so that uploads can serve this very call

    alignas(128) uint32_t reply;  // the request that it answers
    int32_t changes;
    int32_t sums;    // rows of Channel::sum
    int32_t closed;  // no more replies will come, so wait for none
};

// An expert has come to the card, or left it.
struct Change {
    int32_t entry;   // in the card's tables, which have all layers' experts in a row
    int32_t expert;  // in its layer; or -1, if it has left
    int64_t place;   // in bytes from the first slot
};

// On the card, and zero at first.
struct Progress {
    uint32_t requests, blocks_done;
    int32_t is_waiting;
    uint32_t polled, answered;  // the last request that a block has begun to wait for, and has seen the reply to
    int32_t sums;
};

// What all calls have in common.
struct Channel {
    // In memory that both sides see.
    Mailbox* mailbox;
    Change* changes;
    uint32_t* reported_uses;  // by entry: how many pairs have ever chosen it
    int32_t* ids;             // [T * R]: a layer's expert, or -1
    float* routing_weights;   // [T * R]
    View x, sum;
    int32_t* summed_tokens;  // if the request streams, each row of `sum` names its token here
    // On the card.
    Progress* progress;
    uint32_t* uses;
    int32_t* present;  // by entry: as Change::expert, so that a layer's part is an expert map
    int64_t* places;
};

struct Exchange {
    Channel channel;
    int32_t layer, first_entry, experts;
    int32_t tokens, top_k, hidden;
    bool streams;
    ExpertIds ids;
    View x, routing_weights, y;
    int32_t* resolved_ids;  // [T * R], on the card; optional
};

}  // namespace moeblas::impl
