#include "call.hpp"

#include <cstdlib>
#include <cstring>
#include <limits>

namespace moeblas::python {
namespace {

// Large enough that a longer piece would be no faster.
constexpr int64_t kHostPieceTokens = 4096, kGpuPieceTokens = 16384;

}  // namespace

OpenDevice::OpenDevice(const std::string& wanted, int32_t threads, const std::string& kernels)
    : device(wanted, {.threads = threads, .kernels = kernels.c_str()}),
      name(device.info().name),
      is_host(name == "cpu"),
      is_cuda(name.starts_with("cuda")),
      threads(device.info().threads) {
    arrays_on = is_cuda ? name : "cpu";
    if (is_cuda) index = std::stoi(name.substr(name.find(':') + 1));
}

moeblas_threads* OpenDevice::torch_threads() const {
    if (torch_threads_ == nullptr) {
        moeblas_threads* made = nullptr;
        check(moeblas_openmp_threads_create("libtorch_cpu.so", threads, &made));
        torch_threads_.reset(made, moeblas_openmp_threads_destroy);
    }
    return torch_threads_.get();
}

moeblas_view Call::optional(nb::handle object, const char* name, const Shape& shape, const Element* element) {
    if (object.is_none()) return {};
    const Array& array = held_.emplace_back(object, name);
    array.expect_shape(shape);
    return element != nullptr ? view(array, array.element({element}), Use::kRead) : floats(array);
}

moeblas_view Call::ids(const Array& array) {
    array.expect_on(device_.arrays_on);
    if (device_.is_cuda) return view(array, array.element({&kInt32}), Use::kRead);
    // Always a copy: a sort reads ids twice, and another thread could change them in between.
    const Element& element = array.element({&kInt32, &kInt64});
    const int64_t columns = array.columns();
    const int64_t stride = array.row_stride();
    ids_.resize(count(array.shape()));
    for (int64_t done = 0, row = 0; done < std::ssize(ids_); ++row) {
        const std::byte* from = array.data() + row * stride * element.bytes();
        if (element.dtype == kInt32.dtype) {
            std::memcpy(&ids_[done], from, columns * sizeof(int32_t));
            done += columns;
            continue;
        }
        for (int64_t column = 0; column < columns; ++column) {
            int64_t id = 0;
            std::memcpy(&id, from + column * sizeof(id), sizeof(id));
            ids_[done++] = id >= 0 && id <= std::numeric_limits<int32_t>::max() ? static_cast<int32_t>(id) : -1;
        }
    }
    return place(reinterpret_cast<std::byte*>(ids_.data()), kInt32, array.shape(), columns, Use::kRead, Fills::kPart);
}

Result Call::result(nb::handle out, const Shape& shape, const Element& element, Fills fills) {
    if (!out.is_none()) {
        const Array& array = held_.emplace_back(out, "out", Use::kWrite);
        array.expect_shape(shape);
        return {nb::borrow(out), view(array, array.float_element(), Use::kWrite, fills)};
    }
    first_.expect_on(device_.arrays_on);
    const nb::handle allocate = first_.kind().allocate;
    adopts_ = allocate.is_none();
    const nb::object made =
        adopts_ ? own_array(shape, element, fills)
                : call_python(allocate, first_.object(), as_tuple(shape), element.name, fills == Fills::kPart);
    // A subclass may have made anything.
    const Array array(made, "the result", Use::kWrite);
    array.expect_shape(shape);
    array.expect_on(device_.arrays_on);
    return {made, place(array.data(), array.element({&element}), shape, array.row_stride(), Use::kWrite, fills)};
}

nb::object Call::finish(const Result& result) const {
    return adopts_ ? call_python(first_.kind().adopt, first_.object(), result.array) : result.array;
}

moeblas_view Call::view(const Array& array, const Element& element, Use use, Fills fills) {
    array.expect_on(device_.arrays_on);
    if (device_.is_cuda && !array.kind().library.is(first_.kind().library))
        wrong_type("all arrays of a call on CUDA must be of one library, so that they share a stream");
    return place(array.data(), element, array.shape(), array.row_stride(), use, fills);
}

moeblas_view Call::place(std::byte* data, const Element& element, const Shape& shape, int64_t stride, Use use,
                         Fills fills) {
    if (count(shape) == 0) return {nullptr, element.type};
    if (device_.is_host || device_.is_cuda) return {data, element.type, stride};
    const int64_t rows = count(shape) / shape.back();
    const int64_t row_bytes = shape.back() * element.bytes();
    const Copy& copy = copies_.emplace_back(Copy{data, rows, row_bytes, stride * element.bytes(),
                                                 Buffer(device_.device, rows * row_bytes), use == Use::kWrite});
    if (fills == Fills::kPart) {
        std::vector<std::byte> dense(rows * row_bytes);
        for (int64_t row = 0; row < rows; ++row)
            std::memcpy(&dense[row * row_bytes], data + row * copy.stride_bytes, row_bytes);
        copy.buffer.write(dense);
    }
    return copy.buffer.view(element.type, shape.back());
}

nb::object Call::own_array(const Shape& shape, const Element& element, Fills fills) const {
    const int64_t bytes = std::max<int64_t>(count(with_axis(shape, element.bytes())), 1);
    void* data = nullptr;
    nb::capsule owner;
    if (device_.is_cuda) {
        auto buffer = std::make_unique<Buffer>(device_.device, bytes);
        if (fills == Fills::kPart) buffer->write(std::vector<std::byte>(bytes));
        data = buffer->get().data;
        owner = nb::capsule(buffer.release(), [](void* held) noexcept { delete static_cast<Buffer*>(held); });
    } else {
        data = std::calloc(bytes, 1);
        if (data == nullptr) throw std::bad_alloc();
        owner = nb::capsule(data, [](void* held) noexcept { std::free(held); });
    }
    const std::vector<size_t> lengths(shape.begin(), shape.end());
    return nb::cast(nb::ndarray<nb::array_api>(data, lengths.size(), lengths.data(), owner, nullptr, element.dtype,
                                               device_.is_cuda ? nb::device::cuda::value : nb::device::cpu::value,
                                               device_.index));
}

void Call::run(int64_t workspace_bytes, const std::function<void(moeblas_buffer, moeblas_stream)>& work) {
    const moeblas_buffer memory = workspace(workspace_bytes);
    void* const on = stream();
    without_gil([&] {
        work(memory, on);
        complete();
    });
    if (device_.is_host && workspace_bytes > 0) HostWorkspaces::shared()->put_back(std::move(workspace_));
}

int64_t Call::piece_tokens(int64_t tokens) const {
    const int64_t most = most_tokens_ > 0 ? most_tokens_ : device_.is_host ? kHostPieceTokens : kGpuPieceTokens;
    // Equal pieces, since a short last one would read all the weights for a few tokens.
    return tokens <= most ? tokens : (tokens - 1) / ((tokens - 1) / most + 1) + 1;
}

void Call::run_in_pieces(int64_t tokens, std::initializer_list<TokenView> operands, int64_t workspace_bytes,
                         const std::function<void(int64_t, moeblas_buffer, moeblas_stream)>& work) {
    const int64_t piece = piece_tokens(tokens);
    if (piece < tokens && (device_.is_host || device_.is_cuda)) require_apart(tokens, operands);
    run(workspace_bytes, [&](moeblas_buffer workspace, moeblas_stream stream) {
        int64_t left = tokens;
        for (; left > piece; left -= piece) {
            work(piece, workspace, stream);
            for (const TokenView& operand : operands) operand.view->offset += piece * token_bytes(operand);
        }
        work(left, workspace, stream);
    });
}

int64_t Call::token_bytes(const TokenView& operand) {
    const bool is_half = operand.view->type == MOEBLAS_F16 || operand.view->type == MOEBLAS_BF16;
    return operand.rows * operand.view->stride * (is_half ? 2 : 4);
}

// The library sees only a piece, so it cannot tell that one piece's output is a later one's input.
void Call::require_apart(int64_t tokens, std::initializer_list<TokenView> operands) {
    const TokenView& output = *operands.begin();
    for (const TokenView& input : operands) {
        const int64_t ahead =
            reinterpret_cast<intptr_t>(output.view->data) - reinterpret_cast<intptr_t>(input.view->data);
        const int64_t step = token_bytes(input);
        const bool in_step = step == token_bytes(output) && std::abs(ahead) < step;
        if (input.view->data != nullptr && !in_step && ahead < (tokens - 1) * step &&
            -ahead < (tokens - 1) * token_bytes(output))
            wrong_value("out must not overlap other tokens' inputs");
    }
}

moeblas_buffer Call::workspace(int64_t bytes) {
    if (bytes == 0) return {};
    if (!shares_stream()) {
        workspace_ =
            device_.is_host ? HostWorkspaces::shared()->take(device_.device, bytes) : Buffer(device_.device, bytes);
        return workspace_.get();
    }
    const Array& array = held_.emplace_back(
        call_python(first_.kind().allocate, first_.object(), nb::make_tuple(bytes), kUint8.name, false),
        "the workspace");
    array.expect_shape({bytes});
    array.expect_on(device_.name);
    return {array.data(), 0, bytes};
}

void* Call::stream() {
    if (first_.kind().stream.is_none()) return nullptr;
    if (device_.is_cuda)
        return reinterpret_cast<void*>(nb::cast<uintptr_t>(call_python(first_.kind().stream, device_.index)));
    return device_.is_host ? device_.torch_threads() : nullptr;
}

void Call::complete() {
    if (device_.is_host || shares_stream()) return;
    device_.device.wait();
    for (const Copy& copy : copies_) {
        if (!copy.comes_back) continue;
        const std::vector<std::byte> dense = copy.buffer.read<std::byte>();
        for (int64_t row = 0; row < copy.rows; ++row)
            std::memcpy(copy.host + row * copy.stride_bytes, &dense[row * copy.row_bytes], copy.row_bytes);
    }
}

}  // namespace moeblas::python
