#include "os/processors.hpp"

#include <pthread.h>
#include <sched.h>
#include <strings.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/sizes.hpp"
#include "os/libraries.hpp"

namespace moeblas::impl {
namespace {

// A function of the OpenMP runtime, or null if the program has none.
template <class Function>
Function* openmp_function(const char* name) {
    return reinterpret_cast<Function*>(program_symbol(name));
}

class ProcessorSet {
public:
    static constexpr int kLimit = 8 * CPU_SETSIZE;

    // Those that this thread's workers may use.
    static ProcessorSet usable() {
        ProcessorSet set;
        if (!set.add_openmp_places()) sched_getaffinity(0, sizeof(words_), set.words_.data());
        return set;
    }

    int count() const { return CPU_COUNT_S(sizeof(words_), words_.data()); }
    bool has(int processor) const { return CPU_ISSET_S(processor, sizeof(words_), words_.data()); }
    void add(int processor) { CPU_SET_S(processor, sizeof(words_), words_.data()); }
    void confine(pthread_t thread) const { pthread_setaffinity_np(thread, sizeof(words_), words_.data()); }

private:
    // An OpenMP runtime that binds threads has confined the caller to one place, and only it still knows the others.
    bool add_openmp_places() {
        auto* const binds = openmp_function<int()>("omp_get_proc_bind");
        auto* const places = openmp_function<int()>("omp_get_num_places");
        auto* const size_of = openmp_function<int(int)>("omp_get_place_num_procs");
        auto* const read = openmp_function<void(int, int*)>("omp_get_place_proc_ids");
        if (binds == nullptr || places == nullptr || size_of == nullptr || read == nullptr || binds() == 0)
            return false;
        std::array<int, CPU_SETSIZE> processors{};
        for (int place = 0; place < places(); ++place) {
            if (size_of(place) > CPU_SETSIZE) continue;
            read(place, processors.data());
            std::for_each_n(processors.begin(), size_of(place), [&](int processor) { add(processor); });
        }
        return count() > 0;
    }

    std::array<cpu_set_t, kLimit / CPU_SETSIZE> words_{};
};

// Version 2 has "QUOTA PERIOD" in one file, and version 1 a file for each. No quota is "max" or -1.
std::optional<int> quota_of(const std::filesystem::path& cgroup) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
        std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
        std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
    }
    if (quota <= 0 || period <= 0) return {};
    return static_cast<int>(std::min<int64_t>(ceil_div(quota, period), kMaxThreads));
}

}  // namespace

std::string processor_name() {
    std::ifstream file("/proc/cpuinfo");
    for (std::string line; std::getline(file, line);) {
        const size_t colon = line.find(": ");
        if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
    }
    return "unnamed processor";
}

#ifdef __aarch64__
bool has_arm_dot_products() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
bool has_arm_i8mm() { return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0; }
#elif defined(__x86_64__)
bool request_tile_registers() {
    // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which headers older than Linux 5.16 lack.
    constexpr long kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::optional<int> cgroup_quota(const std::filesystem::path& root) {
    std::optional<int> tightest;
    std::ifstream memberships(root / "proc/self/cgroup");
    // Each line is ID:CONTROLLERS:PATH, with no controllers in version 2.
    for (std::string line; std::getline(memberships, line);) {
        std::istringstream fields(line);
        std::string controllers;
        std::string path;
        std::getline(std::getline(fields.ignore(std::ssize(line), ':'), controllers, ':'), path);
        if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
        // Ancestors limit their children. A container may see only its own cgroup, as the topmost folder.
        for (auto cgroup = std::filesystem::path(path).relative_path();; cgroup = cgroup.parent_path()) {
            const std::optional<int> quota = quota_of(root / "sys/fs/cgroup" / controllers / cgroup);
            if (quota && (!tightest || *quota < *tightest)) tightest = quota;
            if (cgroup.empty()) break;
        }
    }
    return tightest;
}

int usable_processors() {
    static const int quota = cgroup_quota().value_or(kMaxThreads);
    return std::min(ProcessorSet::usable().count(), quota);
}

int default_threads() {
    const char* given = std::getenv("OMP_NUM_THREADS");
    int64_t count = given != nullptr ? std::strtol(given, nullptr, 10) : 0;
    if (count <= 0) count = usable_processors();
    if (auto* const limit = openmp_function<int()>("omp_get_max_threads")) count = std::min<int64_t>(count, limit());
    return static_cast<int>(std::clamp<int64_t>(count, 1, kMaxThreads));
}

void place_worker(pthread_t worker, int index) {
    const ProcessorSet usable = ProcessorSet::usable();
    const char* binding = std::getenv("OMP_PROC_BIND");
    if (binding == nullptr || *binding == '\0' || strcasecmp(binding, "false") == 0 || usable.count() == 0)
        return usable.confine(worker);
    int processor = 0;
    for (int skipped = 0; !usable.has(processor) || skipped++ < index % usable.count();) ++processor;
    ProcessorSet own;
    own.add(processor);
    own.confine(worker);
}

}  // namespace moeblas::impl
