// A program that runs OpenMP itself. It does not link libmoeblas, so that a child can load that after the fork.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <omp.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <vector>

#include "cpu/runtime/threads.hpp"
#include "moeblas/interop.h"

namespace moeblas::impl::cpu {
namespace {

// Of the threads that a call on the NULL stream runs on, how many are inside a parallel region.
int threads_in_openmp(int threads) {
    std::atomic<int> entered = 0;
    std::atomic<int> inside = 0;
    Team(nullptr, threads).run(threads, [&] {
        inside += omp_in_parallel() != 0 ? 1 : 0;
        for (++entered; entered < threads;) std::this_thread::yield();
    });
    return inside;
}

// The same for the library's pool for the executable's OpenMP, where it is the tasks that are counted.
int tasks_in_openmp(const char* user) {
    void* library = dlopen(MOEBLAS_LIBRARY, RTLD_NOW);
    auto* create =
        reinterpret_cast<decltype(&moeblas_openmp_threads_create)>(dlsym(library, "moeblas_openmp_threads_create"));
    auto* destroy =
        reinterpret_cast<decltype(&moeblas_openmp_threads_destroy)>(dlsym(library, "moeblas_openmp_threads_destroy"));
    moeblas_threads* threads = nullptr;
    if (create(user, 2, &threads) != MOEBLAS_OK) return -1;
    std::vector<int> inside(2, -100);
    const auto task = [](void* data, int32_t index) { static_cast<int*>(data)[index] = omp_in_parallel(); };
    threads->parallel_for(threads->pool, 2, task, inside.data());
    destroy(threads);
    return inside[0] + inside[1];
}

// A new thread has not yet seen its team stall, however busy the machine is.
template <class Body>
void with_new_team(Body body) {
    std::thread([&] {
        omp_set_num_threads(2);
        int started = 0;
#pragma omp parallel reduction(+ : started)
        ++started;
        ASSERT_EQ(started, 2);
        body();
    }).join();
}

template <class Count>
void expect_none_in_a_child(Count count) {
    EXPECT_EXIT((alarm(60), _exit(count())), testing::ExitedWithCode(0), "");
}

// This comes first, while nothing has loaded the library.
TEST(OpenMpDeathTest, AChildThatLoadsTheLibraryAfterTheForkComputes) {
    ASSERT_EQ(dlopen(MOEBLAS_LIBRARY, RTLD_NOW | RTLD_NOLOAD), nullptr);
    with_new_team([] { expect_none_in_a_child([] { return tasks_in_openmp(""); }); });
}

TEST(OpenMp, TheNullStreamRunsOnTheProgramsTeamButNotInAForkedChild) {
    with_new_team([] {
        EXPECT_EQ(threads_in_openmp(2), 2);
        expect_none_in_a_child([] { return threads_in_openmp(2); });
    });
}

TEST(OpenMp, MoreThreadsThanItHasAreTheLibrarys) {
    with_new_team([] { EXPECT_EQ(threads_in_openmp(3), 0); });
}

TEST(OpenMp, InsideARegionTheWorkersAreTheLibrarys) {
    with_new_team([] {
#pragma omp parallel
        EXPECT_EQ(threads_in_openmp(2), 1);  // the caller
    });
}

TEST(OpenMp, APoolForANamedObject) {
    with_new_team([] {
        EXPECT_EQ(tasks_in_openmp(""), 2);
        EXPECT_EQ(tasks_in_openmp("libabsent.so"), 0);
        EXPECT_EQ(tasks_in_openmp(nullptr), -1);
    });
}

}  // namespace
}  // namespace moeblas::impl::cpu
