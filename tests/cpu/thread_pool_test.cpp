// The library's own threads. `make test-sanitizers` runs the suite Threads under ThreadSanitizer.
#include "os/thread_pool.hpp"

#include <gtest/gtest.h>
#include <pthread.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>
#include <thread>

#include "base/error.hpp"
#include "os/parallel.hpp"
#include "os/processors.hpp"

namespace moeblas::impl {
namespace {

using namespace std::chrono_literals;

template <class Task>
void run_task(int threads, Task task) {
    run_on_threads(
        threads, [](void* data, int32_t thread) { (*static_cast<Task*>(data))(thread); }, &task);
}

// Holds the gate open until every thread has entered.
template <class Task>
void run_on_all(int threads, Task task) {
    std::atomic<uint32_t> entered = 0;
    run_task(threads, [&](int32_t thread) {
        task(thread);
        entered |= 1U << thread;
        while (thread == 0 && entered != (1U << threads) - 1) std::this_thread::yield();
    });
}

// A new thread has no workers yet.
void on_a_new_thread(const std::function<void()>& work) { std::thread(work).join(); }

class Variable {
public:
    Variable(const char* name, const char* value) : name_(name) {
        if (const char* old = std::getenv(name)) old_ = old;
        setenv(name, value, 1);
    }
    ~Variable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

private:
    const char* name_;
    std::optional<std::string> old_;
};

cpu_set_t own_affinity() {
    cpu_set_t set;
    sched_getaffinity(0, sizeof(set), &set);
    return set;
}

TEST(Threads, EachJobSeesWhatTheLastOneWroteWhateverTheTeam) {
    const auto call = [] {
        std::vector<int> values(40);
        for (int job = 1; job <= 3000; ++job) {
            const int threads = 1 + job % 7;
            std::atomic<size_t> next = 0;
            run_task(threads, [&](int32_t thread) {
                EXPECT_LT(thread, threads);
                for (size_t index = 0; (index = next++) < values.size();) {
                    ++values[index];
                    if (job % 100 == 0) std::this_thread::sleep_for(100us);  // so that the caller must sleep too
                }
            });
            ASSERT_EQ(values, std::vector(values.size(), job));
            if (job % 500 == 0) std::this_thread::sleep_for(5ms);
        }
    };
    const std::jthread first(call), second(call);
}

TEST(Threads, SleepingWorkersAreWoken) {
    for (const int threads : {5, 2, 6}) {
        std::vector<std::thread::id> ids(threads);
        run_on_all(threads, [&](int32_t thread) { ids[thread] = std::this_thread::get_id(); });
        EXPECT_EQ(ids[0], std::this_thread::get_id());
        EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), threads);
        std::this_thread::sleep_for(10ms);
    }
}

TEST(Threads, AJobInsideATaskStaysOnItsThread) {
    run_on_all(3, [](int32_t /*thread*/) {
        const std::thread::id outer = std::this_thread::get_id();
        for_each_index(20, 3, [&](int64_t /*index*/) { EXPECT_EQ(std::this_thread::get_id(), outer); });
    });
}

TEST(Threads, WorkersEndWithTheirCaller) {
    static std::atomic<int> living = 0;
    struct Life {
        Life() { ++living; }
        ~Life() { --living; }
    };
    on_a_new_thread([] {
        run_on_all(4, [](int32_t /*thread*/) { thread_local const Life life; });
        EXPECT_EQ(living, 4);
    });
    EXPECT_EQ(living, 0);
}

TEST(Threads, TheLowestIndexGivesTheError) {
    for (int round = 0; round < 50; ++round) {
        try {
            for_each_index(100, 4, [](int64_t index) { require(index < 37, "{}", index); });
            FAIL();
        } catch (const Error& error) {
            EXPECT_STREQ(error.what(), "37");
        }
    }
}

// The caller has run out of work by the time that its check says yes, and a worker is in a loop without end.
TEST(Threads, AnInterruptReachesTheLoopsInsideALoop) {
    std::atomic<bool> started = false;
    struct Caller {
        std::thread::id id = std::this_thread::get_id();
        int checks_since_idle = -1;
    } caller;
    set_interrupt_check(
        [](void* data) -> int32_t {
            Caller& self = *static_cast<Caller*>(data);
            EXPECT_EQ(std::this_thread::get_id(), self.id);
            return self.checks_since_idle >= 0 && ++self.checks_since_idle > 2 ? 1 : 0;
        },
        &caller);
    try {
        for_each_index(2, 2, [&](int64_t /*index*/, int thread) {
            if (thread != 0) for_each_index(INT64_MAX, 1, [&](int64_t /*index*/) { started = true; });
            while (!started) std::this_thread::yield();
            caller.checks_since_idle = 0;
        });
        FAIL();
    } catch (const Error& error) {
        EXPECT_EQ(error.status(), MOEBLAS_INTERRUPTED);
    }
    set_interrupt_check(nullptr, nullptr);
}

// A signal handler that does not return stands for a worker that gets no core.
TEST(ShortOfThreads, AJobDoesNotWaitForAWorkerThatCannotRun) {
    static std::atomic<bool> stopped = false;
    const auto old = std::signal(SIGUSR1, [](int /*signal*/) {
        for (stopped = true; stopped;) std::this_thread::sleep_for(1ms);
    });
    on_a_new_thread([] {
        std::array<pthread_t, 2> handles{};
        run_on_all(2, [&](int32_t thread) { handles[thread] = pthread_self(); });
        pthread_kill(handles[1], SIGUSR1);
        while (!stopped) std::this_thread::yield();
        std::vector<int> threads(10, -1);
        for_each_index(10, 2, [&](int64_t index, int thread) { threads[index] = thread; });
        EXPECT_EQ(threads, std::vector(10, 0));
        stopped = false;
    });
    std::signal(SIGUSR1, old);
}

TEST(ShortOfThreads, AWorkerThatCannotStartLeavesASmallerTeam) {
    on_a_new_thread([] {
        run_on_all(2, [](int32_t /*thread*/) {});
        pthread_attr_t usual, impossible;
        pthread_getattr_default_np(&usual);
        pthread_attr_init(&impossible);
        pthread_attr_setstacksize(&impossible, size_t{1} << 60);
        pthread_setattr_default_np(&impossible);
        std::vector<int> threads(100, -1);
        for_each_index(100, 8, [&](int64_t index, int thread) { threads[index] = thread; });
        pthread_setattr_default_np(&usual);
        for (const int thread : threads) EXPECT_TRUE(thread == 0 || thread == 1) << thread;
    });
}

TEST(DefaultThreads, FollowTheVariableAndElseTheAffinity) {
    on_a_new_thread([] {
        cpu_set_t one{};
        CPU_SET(sched_getcpu(), &one);
        ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
        for (const auto& [value, count] :
             {std::pair{"", 1}, {"0", 1}, {"many", 1}, {"7", 7}, {"3,2", 3}, {"99999999999", kMaxThreads}}) {
            const Variable variable("OMP_NUM_THREADS", value);
            EXPECT_EQ(default_threads(), count) << value;
        }
    });
}

TEST(DefaultThreads, AreBoundOnlyOnRequest) {
    const cpu_set_t all = own_affinity();
    if (CPU_COUNT(&all) < 2) GTEST_SKIP() << "there is only one processor";
    for (const bool bound : {false, true}) {
        const Variable variable("OMP_PROC_BIND", bound ? "true" : "false");
        std::array<cpu_set_t, 3> sets{};
        on_a_new_thread([&] { run_on_all(3, [&](int32_t thread) { sets[thread] = own_affinity(); }); });
        EXPECT_EQ(CPU_COUNT(&sets[1]), bound ? 1 : CPU_COUNT(&all));
        EXPECT_EQ(CPU_EQUAL(&sets[1], &sets[2]), !bound);
    }
}

TEST(DefaultThreads, FollowTheTightestQuota) {
    const auto quota = [](const char* memberships, std::initializer_list<std::pair<const char*, const char*>> files) {
        const std::filesystem::path root = testing::TempDir() + "moeblas-cgroups-" + std::to_string(getpid());
        const auto write = [](const std::filesystem::path& path, const char* text) {
            std::filesystem::create_directories(path.parent_path());
            std::ofstream(path) << text;
        };
        write(root / "proc/self/cgroup", memberships);
        for (const auto& [name, text] : files) write(root / "sys/fs/cgroup" / name, text);
        const std::optional<int> found = cgroup_quota(root);
        std::filesystem::remove_all(root);
        return found;
    };
    EXPECT_EQ(quota("", {}), std::nullopt);
    EXPECT_EQ(quota("0::/\n", {{"cpu.max", "max 100000\n"}}), std::nullopt);
    EXPECT_EQ(quota("0::/\n", {{"cpu.max", "250000 100000\n"}}), 3);
    EXPECT_EQ(quota("0::/a/b/c\n", {{"a/cpu.max", "8000 1000"}, {"a/b/cpu.max", "2 1"}, {"a/b/c/cpu.max", "max 1"}}),
              2);
    const char* const version_1 = "5:cpuset:/\n4:cpu,cpuacct:/docker/hidden\n0::/\n";
    const std::pair period{"cpu,cpuacct/cpu.cfs_period_us", "100000\n"};
    EXPECT_EQ(quota(version_1, {period, {"cpu,cpuacct/cpu.cfs_quota_us", "50000\n"}}), 1);
    EXPECT_EQ(quota(version_1, {period, {"cpu,cpuacct/cpu.cfs_quota_us", "-1\n"}}), std::nullopt);
}

}  // namespace
}  // namespace moeblas::impl
