// Which processors this process may use, and how many threads should run on them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <thread>

namespace moeblas::impl {

inline constexpr int kMaxThreads = 4096;

std::string processor_name();
// Only on Arm, where a program must ask the system what its processor can do.
bool has_arm_dot_products();
bool has_arm_i8mm();
// Only on x86-64. Asks the system to save AMX's registers for every thread of this process, and says whether it will.
// A signal then takes 8 KiB more of its stack.
bool request_tile_registers();

// Those that both this thread's affinity and the cgroups' quotas allow.
int usable_processors();
// OMP_NUM_THREADS, or else the usable processors. In a program that runs OpenMP itself, it is at most OpenMP's current
// count.
int default_threads();

// The tightest quota of this process's cgroups, of either version, in processors and rounded up. Tests change `root`.
std::optional<int> cgroup_quota(const std::filesystem::path& root = "/");

// Lets a new worker of this thread run on all usable processors, or with OMP_PROC_BIND on the one of its index.
void place_worker(std::thread::native_handle_type worker, int index);

}  // namespace moeblas::impl
