// Asks llama.cpp what its models are made of.
//
//     llama_tensors         prints the name of each architecture
//     llama_tensors KEYS    for a GGUF file of keys alone, prints each tensor that such a model may have, and its shape
#include <gguf.h>
#include <llama.h>

#include <cstdio>
#include <vector>

// The library exports these two, but installs no header for them.
enum llm_arch : unsigned;  // NOLINT(readability-identifier-naming)
std::vector<llm_arch> llama_arch_all();
const char* llama_arch_name(llm_arch arch);

namespace {

void print_tensor(ggml_tensor* tensor, void* /*data*/) {
    std::printf("%s", tensor->name);
    for (int axis = ggml_n_dims(tensor) - 1; axis >= 0; --axis)
        std::printf(" %lld", static_cast<long long>(tensor->ne[axis]));
    std::puts("");
}

}  // namespace

int main(int argc, char** argv) {
    if (argc == 1) {
        for (const llm_arch architecture : llama_arch_all()) std::puts(llama_arch_name(architecture));
        return 0;
    }
    llama_backend_init();
    gguf_context* keys = gguf_init_from_file(argv[1], {.no_alloc = true, .ctx = nullptr});
    if (keys == nullptr) return 1;
    llama_model* model = llama_model_init_from_user(keys, print_tensor, nullptr, llama_model_default_params());
    const int status = model != nullptr ? 0 : 1;
    llama_model_free(model);
    gguf_free(keys);
    return status;
}
