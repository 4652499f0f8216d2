// The program that loaded the plug-in: its ggml's functions, and what the user asked for.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <optional>
#include <string>

#include "abi.hpp"

namespace moeblas::ggml {

// Functions of ggml and of the CUDA driver are looked up rather than linked, so that one build serves every version,
// and a missing function gets a clear message.
void* find_symbol(const char* name);

template <class Result, class... Arguments>
Result call(const char* name, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(find_symbol(name))(arguments...);
}

enum class Mode : uint8_t { kAuto, kPacked, kBorrowed };

struct Host {
    // Throws the reason if the plug-in should step aside.
    Host();

    Mode mode;
    bool verbose;
    std::optional<bool> uses_cuda;  // empty if the user has not said
    std::optional<int64_t> cache_bytes;
    bool saves_addresses;
    int gpu_batch;  // from this many tokens on, ggml's GPU back ends copy the experts over and multiply there

    int api_version;

    // Calls `body` with an Api2 or an Api3.
    auto with_api(const auto& body) const { return api_version == Api2::kVersion ? body(Api2{}) : body(Api3{}); }
    const BufferFields& fields(const Buffer* buffer) const;
    Buffer* make_buffer(BufferType* type, const BufferCalls& calls, void* context, size_t bytes) const;

    const char* (*op_name)(const Tensor*);
    BufferType* (*cpu_buffer_type)();
    bool (*is_host_memory)(BufferType*);
    Device* (*find_device)(DeviceKind);

private:
    void check_layouts() const;

    void* buffer_init_;
};

const Host& host();

// The count of threads that the program last asked for, or 0.
inline std::atomic<int32_t> host_threads = 0;
// Set as the plug-in loads, if the experts that llama.cpp keeps off the cards are to be cached on one. Its buffers then
// hold those experts alone, as the file has them.
inline bool feeds_cards = false;
// Whether the program was started with llama.cpp's own cache of experts, which needs them in the host's buffers.
bool has_own_expert_cache();

// Whether the experts stay in the host's own buffers. They must, for a GPU to take over large batches, and they do
// where the plug-in's would take more addresses than there may be.
bool shares_with_gpu();
inline bool stays_in_host_buffers() { return !feeds_cards && (shares_with_gpu() || host().saves_addresses); }
// They are borrowed then, and on fewer tokens than this, ggml's kernels beat reordering the weights on every call.
inline constexpr int kLeastSharedBatch = 16;

// Tells `moeblas exec`, if that started the program, that the plug-in is in.
void confirm_loading();

// Straight to stderr, since llama-bench silences ggml's log.
inline void report(const std::string& line) { std::fprintf(stderr, "moeblas: %s\n", line.c_str()); }

// For the calls that ggml gives no way to fail.
void or_abort(const auto& body) noexcept {
    try {
        body();
    } catch (const std::exception& error) {
        report(error.what());
        std::abort();
    }
}

Status or_failure(const auto& body) noexcept {
    try {
        return body();
    } catch (const std::exception& error) {
        report(error.what());
        return Status::kFailed;
    }
}

}  // namespace moeblas::ggml
