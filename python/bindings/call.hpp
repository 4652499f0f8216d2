// One hot call: its arrays become views, and it gets a workspace, a stream and results of the first array's kind.
//
//   The CPU      reads the arrays in place. With PyTorch, the threads are PyTorch's.
//   CUDA         reads them in place. With PyTorch, memory and stream are PyTorch's and nothing waits. With other
//                libraries, the memory is ours and the call waits for the default stream.
//   The others   have no pointers to share, so host arrays are copied there and back.
#pragma once

#include <map>
#include <memory>

#include "arrays.hpp"
#include "workspaces.hpp"

namespace moeblas::python {

struct OpenDevice {
    OpenDevice(const std::string& wanted, int32_t threads, const std::string& kernels);

    // PyTorch's OpenMP team, which spins between its operators. It needs the GIL.
    moeblas_threads* torch_threads() const;

    Device device;
    std::string name;
    std::string arrays_on;  // where its arrays must be
    bool is_host, is_cuda;
    int32_t threads;
    int index = 0;  // of a CUDA card
    // By operation and desc. The GIL guards them.
    std::map<std::vector<int64_t>, std::shared_ptr<const void>> plans;

private:
    mutable std::shared_ptr<moeblas_threads> torch_threads_;
};
using DeviceRef = std::shared_ptr<OpenDevice>;

struct Result {
    nb::object array;
    moeblas_view view;
};

// Whether a call leaves part of its result unwritten.
enum class Fills : uint8_t { kAll, kPart };

// A view with `rows` rows for each token.
struct TokenView {
    moeblas_view* view;
    int64_t rows = 1;
};

class Call {
public:
    // `most_tokens` is a piece's limit, where that is not the usual one.
    Call(const OpenDevice& device, const Array& first, int64_t most_tokens = 0)
        : device_(device), first_(first), most_tokens_(most_tokens) {}

    moeblas_view floats(const Array& array) { return view(array, array.float_element(), Use::kRead); }
    // None is an operand left out. Without `element`, any float will do.
    moeblas_view optional(nb::handle object, const char* name, const Shape& shape, const Element* element = &kFloat32);
    moeblas_view ids(const Array& array);
    // Writes to `out`, or if that is None to a new array, whose unwritten part is 0.
    Result result(nb::handle out, const Shape& shape, const Element& element, Fills fills = Fills::kAll);

    // Calls work(workspace, stream) without the GIL.
    void run(int64_t workspace_bytes, const std::function<void(moeblas_buffer, moeblas_stream)>& work);

    // A long call goes in pieces, which bounds its workspace. This many tokens are in each but the last.
    int64_t piece_tokens(int64_t tokens) const;
    // Calls work(tokens, workspace, stream) for each piece, with `operands` moved to its rows. The first is the output.
    void run_in_pieces(int64_t tokens, std::initializer_list<TokenView> operands, int64_t workspace_bytes,
                       const std::function<void(int64_t, moeblas_buffer, moeblas_stream)>& work);
    // The result as the caller gets it.
    nb::object finish(const Result& result) const;

private:
    // A matrix in host memory, and its copy on the device.
    struct Copy {
        std::byte* host;
        int64_t rows, row_bytes, stride_bytes;
        Buffer buffer;
        bool comes_back;
    };

    bool shares_stream() const { return device_.is_cuda && !first_.kind().stream.is_none(); }
    moeblas_view view(const Array& array, const Element& element, Use use, Fills fills = Fills::kPart);
    moeblas_view place(std::byte* data, const Element& element, const Shape& shape, int64_t stride, Use use,
                       Fills fills);
    nb::object own_array(const Shape& shape, const Element& element, Fills fills) const;
    moeblas_buffer workspace(int64_t bytes);
    void* stream();
    void complete();
    static int64_t token_bytes(const TokenView& operand);
    static void require_apart(int64_t tokens, std::initializer_list<TokenView> operands);

    const OpenDevice& device_;
    const Array& first_;
    int64_t most_tokens_;
    std::vector<Array> held_;
    std::vector<int32_t> ids_;
    std::vector<Copy> copies_;
    Buffer workspace_;
    bool adopts_ = false;
};

}  // namespace moeblas::python
