#include "storage.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "host.hpp"
#include "pages.hpp"

namespace moeblas::ggml {
namespace {

// A stack that is kept outside its buffer: packed, or borrowed from a second mapping of its file.
class HeldStack : public Stack {
public:
    HeldStack(const Tensor& stack, const void* from, bool would_borrow)
        : HeldStack(stack, from, would_borrow, Pages::second_mapping(from, stack.extent[2] * stack.stride[2])) {}

    const std::optional<Pages>& mapping() const { return mapping_; }
    std::byte* plain(std::byte* place_in_buffer) const {
        if (mapping_) return mapping_->data();
        std::call_once(unpacked_, [&] { unpack(place_in_buffer); });
        return place_in_buffer;
    }

private:
    HeldStack(const Tensor& stack, const void* from, bool would_borrow, std::optional<Pages> file)
        : Stack(stack, !(would_borrow && file), [&](const Rows& part) {
              const bool borrow = would_borrow && file;
              return Weights(cpu(), describe(part, borrow ? file->data() : from), {.borrow = borrow ? 1 : 0});
          }) {
        if (file) release_shared_pages(from, bytes());
        if (!packed()) mapping_ = std::move(file);
    }

    mutable std::once_flag unpacked_;
    std::optional<Pages> mapping_;
};

// Most of the time goes to new pages.
void copy_in_parallel(const std::byte* from, std::byte* to, size_t bytes) {
    constexpr size_t kPiece = 4 << 20;
#pragma omp parallel for if (bytes > kPiece)
    for (size_t at = 0; at < bytes; at += kPiece) std::memcpy(to + at, from + at, std::min(kPiece, bytes - at));
}

class Storage {
public:
    // A quarter of memory is left for the other weights and for the caches.
    explicit Storage(size_t bytes) : pages_(Pages::reserve(bytes)) {
        const size_t quarter = available_memory() / 4;
        if (feeds_cards) {
            borrows_ = true;
            copies_ = bytes <= 3 * quarter;
            if (copies_) ask_for_huge_pages(base(), bytes);
        } else if (host().mode != Mode::kAuto) {
            borrows_ = host().mode == Mode::kBorrowed;
        } else if (bytes > 3 * quarter) {
            borrows_ = true;
            dense_allowance_ = quarter;
        }
    }

    static Storage& of(const Buffer* buffer) { return *static_cast<Storage*>(host().fields(buffer).context); }
    const Pages& pages() const { return pages_; }
    std::byte* base() const { return pages_.data(); }

    const HeldStack* held(const Tensor& tensor) const {
        const auto found = held_.find(static_cast<std::byte*>(tensor.data));
        return found != held_.end() ? &found->second : nullptr;
    }

    void write(const Tensor& tensor, const void* from, size_t offset, size_t bytes) {
        std::byte* to = static_cast<std::byte*>(tensor.data) + offset;
        make_plain(to, bytes);
        const bool dense = tensor.extent[2] == 1;
        const bool whole_stack = host().fields(tensor.buffer).usage != Usage::kCompute && is_weight_stack(tensor) &&
                                 (!dense || is_quantized(tensor)) && bytes == tensor.extent[2] * tensor.stride[2];
        const bool allowed = whole_stack && dense && bytes <= dense_allowance_;
        if (allowed) dense_allowance_ -= bytes;
        const bool borrows = borrows_ && !allowed;
        // Short of memory, it borrows the file. Short of addresses too, it borrows the buffer, which it already has.
        const auto hold = [&](bool borrow) { return had_memory([&] { held_.try_emplace(to, tensor, from, borrow); }); };
        const bool is_mapped = feeds_cards && Pages::second_mapping(from, bytes);
        const bool stays_plain = feeds_cards && (copies_ || !is_mapped);
        if (whole_stack && !stays_plain && (hold(borrows) || (!borrows && hold(true)))) return;
        copy_in_parallel(static_cast<const std::byte*>(from), to, bytes);
        if (is_mapped) release_shared_pages(from, bytes);
    }

    void read(std::byte* from, std::byte* to, size_t bytes) const {
        for (std::byte* const end = from + bytes; from < end;) {
            const auto next = first_held_after(from);
            const bool inside = next != held_.end() && next->first <= from;
            std::byte* stop =
                next == held_.end() ? end : std::min(end, next->first + (inside ? next->second.bytes() : 0));
            if (!inside) {
                std::copy(from, stop, to);
            } else if (static_cast<size_t>(stop - from) == next->second.bytes()) {
                next->second.unpack(to);
            } else {
                std::vector<std::byte> whole(next->second.bytes());
                next->second.unpack(whole.data());
                std::copy_n(&whole[from - next->first], stop - from, to);
            }
            to += stop - from;
            from = stop;
        }
    }

    void fill(std::byte* to, uint8_t value, size_t bytes) {
        make_plain(to, bytes);
        std::memset(to, value, bytes);
    }

private:
    using Held = std::map<std::byte*, HeldStack>;

    // The first stack that ends after `address`.
    Held::const_iterator first_held_after(std::byte* address) const {
        const auto next = held_.upper_bound(address);
        if (next == held_.begin()) return next;
        const auto before = std::prev(next);
        return before->first + before->second.bytes() > address ? before : next;
    }

    // Before a range is overwritten: stacks within it are dropped, and those partly in it move into the buffer.
    void make_plain(std::byte* start, size_t bytes) {
        for (auto stack = first_held_after(start); stack != held_.end() && stack->first < start + bytes;
             stack = held_.erase(stack)) {
            if (stack->first < start || stack->first + stack->second.bytes() > start + bytes)
                stack->second.unpack(stack->first);
        }
    }

    Pages pages_;
    bool borrows_ = false;
    // For a card, experts that fit are copied out of their file, whose mapping few drivers can pin.
    bool copies_ = false;
    // Every token reads the dense weights, so this many bytes of them are packed even where the rest is borrowed.
    size_t dense_allowance_ = 0;
    Held held_;
};

std::byte* address(const Tensor* tensor, size_t offset) { return static_cast<std::byte*>(tensor->data) + offset; }

constexpr BufferCalls kBufferCalls{
    .free = [](Buffer* buffer) { delete &Storage::of(buffer); },
    .base = [](Buffer* buffer) -> void* { return Storage::of(buffer).base(); },
    .fill = [](Buffer* buffer, Tensor* tensor, uint8_t value, size_t offset,
               size_t bytes) { or_abort([&] { Storage::of(buffer).fill(address(tensor, offset), value, bytes); }); },
    .write = [](Buffer* buffer, Tensor* tensor, const void* from, size_t offset,
                size_t bytes) { or_abort([&] { Storage::of(buffer).write(*tensor, from, offset, bytes); }); },
    .read =
        [](Buffer* buffer, const Tensor* tensor, void* to, size_t offset, size_t bytes) {
            or_abort([&] { Storage::of(buffer).read(address(tensor, offset), static_cast<std::byte*>(to), bytes); });
        },
    .clear =
        [](Buffer* buffer, uint8_t value) {
            Storage::of(buffer).fill(Storage::of(buffer).base(), value, host().fields(buffer).bytes);
        },
};

Buffer* allocate(BufferType* type, size_t bytes) {
    try {
        return host().make_buffer(type, kBufferCalls, new Storage(bytes), bytes);
    } catch (const std::exception& error) {
        report(error.what());
        return nullptr;
    }
}

const HeldStack* find_held(const Tensor& stack) {
    // An empty buffer has no storage.
    return stack.data != nullptr && is_in_own_buffer(stack) ? Storage::of(stack.buffer).held(stack) : nullptr;
}

BufferType* own_type = nullptr;

}  // namespace

const moeblas::Device& cpu() {
    // Never destroyed: the host may free its model from a static destructor.
    // ggml's own results depend on the batch too.
    static const auto& device = *new moeblas::Device("cpu", {.batch_dependent = 1});
    return device;
}

void make_own_buffer_type(Device* device) {
    own_type = host().with_api([&]<class Api>(Api) {
        static typename Api::TypeTable table{.name = [](BufferType*) { return "MOEBLAS"; },
                                             .allocate = allocate,
                                             .alignment = [](BufferType*) -> size_t { return 64; },
                                             .device = device};
        return reinterpret_cast<BufferType*>(&table);
    });
}

BufferType* own_buffer_type() { return own_type; }

bool is_in_own_buffer(const Tensor& tensor) {
    const Buffer* buffer = whole_of(tensor).buffer;
    return buffer != nullptr && host().fields(buffer).type == own_type;
}

const Stack* held_stack(const Tensor& stack) { return find_held(stack); }

bool is_packed(const Tensor& stack) {
    const HeldStack* held = find_held(stack);
    return held != nullptr && held->packed();
}

Pages pages_of(const Tensor& stack) {
    const HeldStack* held = find_held(stack);
    const Pages& buffer = Storage::of(stack.buffer).pages();
    return held != nullptr ? held->mapping().value_or(buffer) : buffer;
}

void* plain_data(const Tensor& tensor) {
    const Tensor& whole = whole_of(tensor);
    const HeldStack* held = find_held(whole);
    return held != nullptr ? held->plain(address(&whole, 0)) + tensor.view_offset : tensor.data;
}

}  // namespace moeblas::ggml
