// The program that loaded the plug-in: its ggml's functions, and what the user asked for.
#pragma once

#include <cstdio>
#include <string>

#include "abi.hpp"

namespace moeblas::ggml {

enum class Mode : uint8_t { kAuto, kPacked, kBorrowed };

struct Host {
    // Throws the reason if the plug-in should step aside.
    Host();

    Mode mode;
    bool verbose;
    bool saves_addresses;
    int gpu_batch;  // from this many tokens on, ggml's GPU back ends copy the experts over and multiply there

    const char* (*op_name)(const Tensor*);
    Buffer* (*make_buffer)(BufferType*, BufferCalls, void* context, size_t bytes);
    BufferType* (*cpu_buffer_type)();
    bool (*is_host_memory)(BufferType*);
    Device* (*find_device)(DeviceKind);
};

const Host& host();

// Whether the experts stay in the host's own buffers. They must, for a GPU to take over large batches, and they do
// where the plug-in's would take more addresses than there may be.
bool shares_with_gpu();
inline bool stays_in_host_buffers() { return shares_with_gpu() || host().saves_addresses; }
// They are borrowed then, and on fewer tokens than this, ggml's kernels beat reordering the weights on every call.
inline constexpr int kLeastSharedBatch = 16;

// Straight to stderr, since llama-bench silences ggml's log.
inline void report(const std::string& line) { std::fprintf(stderr, "moeblas: %s\n", line.c_str()); }

}  // namespace moeblas::ggml
