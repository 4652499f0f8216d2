#include "os/openmp.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "os/backoff.hpp"
#include "os/libraries.hpp"
#include "os/thread_pool.hpp"

namespace moeblas::impl {
namespace {

// Whether the object itself names a library that starts with `prefix` among its dependencies.
bool links(const dl_phdr_info& object, std::string_view prefix) {
    for (int segment = 0; segment < object.dlpi_phnum; ++segment) {
        if (object.dlpi_phdr[segment].p_type != PT_DYNAMIC) continue;
        const auto* entries = reinterpret_cast<const ElfW(Dyn)*>(object.dlpi_addr + object.dlpi_phdr[segment].p_vaddr);
        ElfW(Addr) names = 0;
        for (const auto* entry = entries; entry->d_tag != DT_NULL; ++entry)
            if (entry->d_tag == DT_STRTAB) names = entry->d_un.d_ptr;
        if (names < object.dlpi_addr) names += object.dlpi_addr;  // only some loaders have relocated it
        for (const auto* entry = entries; entry->d_tag != DT_NULL; ++entry) {
            if (entry->d_tag != DT_NEEDED) continue;
            if (std::string_view(reinterpret_cast<const char*>(names + entry->d_un.d_val)).starts_with(prefix))
                return true;
        }
    }
    return false;
}

const char* caller_with_openmp() {
    struct Search {
        bool at_executable = true;  // which comes first
        const char* found = nullptr;
    } search;
    const auto visit = [](dl_phdr_info* object, size_t /*size*/, void* data) {
        Search& state = *static_cast<Search*>(data);
        const bool is_executable = std::exchange(state.at_executable, false);
        if (!is_executable && !links(*object, "libmoeblas")) return 0;
        if (!links(*object, "libgomp") && !links(*object, "libomp") && !links(*object, "libiomp5")) return 0;
        state.found = is_executable ? "" : object->dlpi_name;
        return 1;
    };
    dl_iterate_phdr(visit, &search);
    return search.found;
}

// A process can hold several runtimes. This finds the one that the loader binds `user` to, and keeps it loaded.
void* runtime_of(const char* user) {
    void* object = dlopen(*user != '\0' ? user : nullptr, RTLD_LAZY | RTLD_NOLOAD);
    if (object == nullptr) return nullptr;
    // A preloaded GNU runtime cannot replace LLVM's or Intel's, since it lacks their entry point.
    const char* name = dlsym(object, "__kmpc_fork_call") != nullptr ? "__kmpc_fork_call" : "GOMP_parallel";
    void* entry = program_symbol(name);
    if (entry == nullptr) entry = dlsym(object, name);
    Dl_info owner{};
    const bool found = entry != nullptr && dladdr(entry, &owner) != 0;
    void* runtime = found ? dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    dlclose(object);
    return runtime;
}

// It also tells of a fork from before the library was loaded. Without /proc, one cannot be ruled out.
bool may_be_forked_child() {
    constexpr unsigned kForkedWithoutExec = 0x40;  // Linux's PF_FORKNOEXEC
    constexpr int kNameField = 2, kFlagsField = 9;
    std::array<char, 256> text{};
    const int file = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    if (file < 0) return true;
    const bool was_read = read(file, text.data(), text.size() - 1) > 0;
    close(file);
    const char* at = was_read ? std::strrchr(text.data(), ')') : nullptr;  // the name may hold spaces and brackets
    for (int field = kNameField; field < kFlagsField && at != nullptr; ++field) at = std::strchr(at + 1, ' ');
    return at == nullptr || (std::strtoul(at, nullptr, 10) & kForkedWithoutExec) != 0;
}

bool forked_since_loading = false;
const bool sees_forks = pthread_atfork(nullptr, nullptr, [] { forked_since_loading = true; }) == 0;

// Each thread that uses OpenMP has a team of its own.
constinit thread_local Backoff team_backoff;

// Tasks for whichever threads come to take them.
struct SharedTasks {
    int32_t count;
    OpenMp::Task task;
    void* data;
    std::atomic<int32_t> next = 0;
    pthread_t caller = pthread_self();
    Backoff::Clock::duration caller_worked{};

    static void take(void* shared) {
        SharedTasks& self = *static_cast<SharedTasks*>(shared);
        const bool is_caller = pthread_equal(pthread_self(), self.caller) != 0;
        const auto start = is_caller ? Backoff::Clock::now() : Backoff::Clock::time_point();
        for (int32_t index = 0; (index = self.next++) < self.count;) self.task(self.data, index);
        if (is_caller) self.caller_worked = Backoff::Clock::now() - start;
    }
};

}  // namespace

OpenMp::OpenMp(const char* user) {
    if (user == nullptr || !sees_forks || may_be_forked_child()) return;
    void* runtime = runtime_of(user);
    max_threads_ = reinterpret_cast<decltype(max_threads_)>(library_symbol(runtime, "omp_get_max_threads"));
    in_parallel_ = reinterpret_cast<decltype(in_parallel_)>(library_symbol(runtime, "omp_in_parallel"));
    if (max_threads_ != nullptr && in_parallel_ != nullptr)
        parallel_ = reinterpret_cast<decltype(parallel_)>(library_symbol(runtime, "GOMP_parallel"));
}

const OpenMp& OpenMp::of_caller() {
    static const OpenMp openmp(caller_with_openmp());
    return openmp;
}

bool OpenMp::try_run(int32_t threads, int32_t tasks, Task task, void* data) const {
    if (parallel_ == nullptr || forked_since_loading || is_inside_task()) return false;
    if (in_parallel_() != 0 || threads > max_threads_()) return false;
    const auto start = Backoff::Clock::now();
    if (!team_backoff.is_over(start)) return false;
    SharedTasks shared{tasks, task, data};
    // Always the whole team, since OpenMP ends and starts threads whenever the size changes.
    parallel_(SharedTasks::take, &shared, 0, 0);
    const auto end = Backoff::Clock::now();
    team_backoff.record(end, shared.caller_worked, end - start - shared.caller_worked);
    return true;
}

void OpenMp::run(int32_t threads, int32_t tasks, Task task, void* data) const {
    if (try_run(threads, tasks, task, data)) return;
    SharedTasks shared{tasks, task, data};
    run_on_threads(
        tasks, [](void* all, int32_t /*thread*/) { SharedTasks::take(all); }, &shared);
}

}  // namespace moeblas::impl
