// Buffers, programs and launches.
#include "shader/opencl/driver.hpp"

#include <algorithm>
#include <mutex>

#include "shader/opencl/images.hpp"
#include "shader/opencl/source.hpp"

namespace moeblas::impl::opencl {
namespace {

using shader::Params;

// One kernel must finish before the next starts, and nothing but the queue's order sees to that.
void check_in_order(cl_command_queue queue) {
    const auto properties = query<cl_command_queue_properties>(cl().GetCommandQueueInfo, queue, CL_QUEUE_PROPERTIES);
    require((properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) == 0,
            "an OpenCL queue must run in order, but this one does not");
}

class BuiltKernel final : public shader::Kernel {
public:
    // `images` is null for a kernel that reads none.
    BuiltKernel(cl_program built, const shader::Program& program, std::string_view tier, cl_command_queue default_queue,
                const Images* images)
        : Kernel(program),
          pointers_(program.pointers),
          matrices_(program.constants[shader::kMatrices]),
          default_queue_(default_queue),
          images_(images) {
        cl_int result = CL_SUCCESS;
        kernel_.reset(cl().CreateKernel(built, "entry", &result));
        check(result, "creating a kernel");
        // NVIDIA's driver answers less than it runs, since it fits a kernel's registers to the required size of a
        // group.
        if (tier == "ptx") return;
        auto* device = query<cl_device_id>(cl().GetCommandQueueInfo, default_queue, CL_QUEUE_DEVICE);
        most_threads_ = query<size_t>(cl().GetKernelWorkGroupInfo, kernel_.get(), device, CL_KERNEL_WORK_GROUP_SIZE);
    }

    uint32_t most_threads() const override { return most_threads_; }

    void launch(const Params& params, int64_t groups, int64_t /*group_operations*/, Stream stream) const override {
        auto* queue = stream != nullptr ? static_cast<cl_command_queue>(stream) : default_queue_;
        if (queue != default_queue_) check_in_order(queue);
        // As in kernels/main.cl.
        struct Scalars {
            std::array<int64_t, Params::kMostPointers> offsets;
            decltype(Params::words) words;
        } scalars{.words = params.words};
        const std::scoped_lock lock(mutex_);  // a kernel holds its arguments
        for (uint32_t i = 0; i < pointers_; ++i) {
            const Address& at = params.pointers[i];
            if (at.base != nullptr) scalars.offsets[i] = at.offset;
            check(cl().SetKernelArg(kernel_.get(), i + 1, sizeof(at.base), &at.base), "passing a buffer");
        }
        for (uint32_t i = 0; images_ != nullptr && i < 2; ++i) {
            const void* const image = images_->of(params.pointers[std::min(i, matrices_ - 1)].base);
            check(cl().SetKernelArg(kernel_.get(), pointers_ + 1 + i, sizeof(image), &image), "passing an image");
        }
        check(cl().SetKernelArg(kernel_.get(), 0, sizeof(scalars), &scalars), "passing arguments");
        const shader::Grid2 grid(groups);
        const std::array<size_t, 2> group = {threads(), 1};
        const std::array<size_t, 2> all = {grid.x * group[0], grid.y};
        check(
            cl().EnqueueNDRangeKernel(queue, kernel_.get(), 2, nullptr, all.data(), group.data(), 0, nullptr, nullptr),
            "launching a kernel");
    }

private:
    Owned<cl_kernel> kernel_{nullptr, cl().ReleaseKernel};
    uint32_t pointers_, matrices_, most_threads_ = threads();
    cl_command_queue default_queue_;
    const Images* images_;
    mutable std::mutex mutex_;
};

class OpenClDriver final : public shader::Driver {
public:
    OpenClDriver(Owned<cl_context> context, Owned<cl_command_queue> queue, shader::Capabilities capabilities)
        : capabilities_(std::move(capabilities)), context_(std::move(context)), queue_(std::move(queue)) {
        check_in_order(queue_.get());
    }
    ~OpenClDriver() override { cl().Finish(queue_.get()); }

    const shader::Capabilities& capabilities() const override { return capabilities_; }

    void* allocate(int64_t bytes) override {
        cl_int result = CL_SUCCESS;
        Owned<cl_mem> buffer(cl().CreateBuffer(context_.get(), CL_MEM_READ_WRITE, bytes, nullptr, &result),
                             cl().ReleaseMemObject);
        if (result == CL_INVALID_BUFFER_SIZE) {
            fail(MOEBLAS_OUT_OF_MEMORY, "{} bytes are more than the {} that one buffer on {} can hold", bytes,
                 capabilities_.largest_allocation, capabilities_.name);
        }
        check(result, "allocating a buffer");
        // Drivers allocate on first use, and would then report the lack of memory from some later call.
        cl_mem handle = buffer.get();
        check(cl().EnqueueMigrateMemObjects(queue_.get(), 1, &handle, CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, 0,
                                            nullptr, nullptr),
              "allocating a buffer");
        check(cl().Finish(queue_.get()), "allocating a buffer");
        return buffer.release();
    }
    void* allocate_weights(int64_t bytes) override {
        Owned<cl_mem> buffer(static_cast<cl_mem>(allocate(bytes)), cl().ReleaseMemObject);
        if (dialect_.weight_images) images_.add(context_.get(), buffer.get(), bytes);
        return buffer.release();
    }
    void free(void* base) noexcept override {
        images_.remove(base);
        cl().ReleaseMemObject(static_cast<cl_mem>(base));
    }

    // A blocking write may return before the device has the bytes, and another queue would not wait for them.
    void write(Address to, const void* from, int64_t bytes) override {
        check(cl().EnqueueWriteBuffer(queue_.get(), static_cast<cl_mem>(to.base), CL_TRUE, to.offset, bytes, from, 0,
                                      nullptr, nullptr),
              "writing a buffer");
        wait(nullptr);
    }
    void read(Address from, void* to, int64_t bytes) override {
        check(cl().EnqueueReadBuffer(queue_.get(), static_cast<cl_mem>(from.base), CL_TRUE, from.offset, bytes, to, 0,
                                     nullptr, nullptr),
              "reading a buffer");
    }
    void wait(Stream stream) override {
        check(cl().Finish(stream != nullptr ? static_cast<cl_command_queue>(stream) : queue_.get()), "running a queue");
    }

    // Runs follow one another without a pause, between markers that the device stamps.
    void measure_time(const std::function<void(Stream)>& work, std::span<double> seconds) override {
        wait(nullptr);
        cl_int result = CL_SUCCESS;
        const Owned<cl_command_queue> queue(
            cl().CreateCommandQueue(context_.get(), device_, CL_QUEUE_PROFILING_ENABLE, &result),
            cl().ReleaseCommandQueue);
        check(result, "creating a queue");
        std::vector<Owned<cl_event>> ends;
        ends.reserve(seconds.size() + 1);
        for (size_t run = 0; run <= seconds.size(); ++run) {
            work(queue.get());
            cl_event end = nullptr;
            check(cl().EnqueueMarkerWithWaitList(queue.get(), 0, nullptr, &end), "marking a queue");
            ends.emplace_back(end, cl().ReleaseEvent);
        }
        wait(queue.get());
        const auto time = [&](size_t run) {
            return query<cl_ulong>(cl().GetEventProfilingInfo, ends[run].get(), CL_PROFILING_COMMAND_END);
        };
        for (size_t run = 0; run < seconds.size(); ++run)
            seconds[run] = 1e-9 * static_cast<double>(time(run + 1) - time(run));
    }

    std::string code(const shader::Program& program) const override { return program_text(program, dialect_); }

    std::unique_ptr<shader::Kernel> compile(const shader::Program& program, std::string& binary) override {
        Owned<cl_program> built = load(binary);
        if (!built) {
            built = build(program);
            binary = binary_of(built.get());
        }
        return std::make_unique<BuiltKernel>(built.get(), program, capabilities_.tier, queue_.get(),
                                             reads_images(program, dialect_) ? &images_ : nullptr);
    }

private:
    // Null if the driver will not have it.
    Owned<cl_program> load(const std::string& binary) const {
        Owned<cl_program> built(nullptr, cl().ReleaseProgram);
        const size_t size = binary.size();
        const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
        if (size > 0)
            built.reset(cl().CreateProgramWithBinary(context_.get(), 1, &device_, &size, &bytes, nullptr, nullptr));
        if (built && cl().BuildProgram(built.get(), 1, &device_, options(), nullptr, nullptr) != CL_SUCCESS)
            built.reset();
        return built;
    }

    Owned<cl_program> build(const shader::Program& program) const {
        const std::string text = code(program);
        const char* start = text.c_str();
        cl_int result = CL_SUCCESS;
        Owned<cl_program> built(cl().CreateProgramWithSource(context_.get(), 1, &start, nullptr, &result),
                                cl().ReleaseProgram);
        check(result, "creating a program");
        result = cl().BuildProgram(built.get(), 1, &device_, options(), nullptr, nullptr);
        if (result == CL_BUILD_PROGRAM_FAILURE) {
            fail(MOEBLAS_DEVICE_ERROR, "the driver could not compile the {} kernel: {:?}", program.source,
                 query<std::string>(cl().GetProgramBuildInfo, built.get(), device_, CL_PROGRAM_BUILD_LOG)
                     .substr(0, 1000));
        }
        check(result, "compiling a kernel");
        return built;
    }

    const char* options() const { return capabilities_.tier == "dot" ? "-w -cl-std=CL3.0" : "-w -cl-std=CL1.2"; }

    // A program has a binary for each device of its context, and only ours has been built.
    static std::string binary_of(cl_program built) {
        const auto count = query<cl_uint>(cl().GetProgramInfo, built, CL_PROGRAM_NUM_DEVICES);
        std::vector<size_t> sizes(count);
        if (cl().GetProgramInfo(built, CL_PROGRAM_BINARY_SIZES, count * sizeof(size_t), sizes.data(), nullptr) !=
            CL_SUCCESS)
            return {};
        const auto ours = std::ranges::max_element(sizes);
        std::string binary(*ours, '\0');
        std::vector<char*> places(count);
        places[ours - sizes.begin()] = binary.data();
        return cl().GetProgramInfo(built, CL_PROGRAM_BINARIES, count * sizeof(char*), places.data(), nullptr) ==
                       CL_SUCCESS
                   ? binary
                   : "";
    }

    shader::Capabilities capabilities_;
    Owned<cl_context> context_;
    Owned<cl_command_queue> queue_;
    cl_device_id device_ = query<cl_device_id>(cl().GetCommandQueueInfo, queue_.get(), CL_QUEUE_DEVICE);
    Dialect dialect_{
        capabilities_.tier,
        (query<cl_device_fp_config>(cl().GetDeviceInfo, device_, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_FMA) != 0,
        capabilities_.largest_image != 0};
    Images images_;
};

}  // namespace

std::unique_ptr<shader::Driver> make_driver(Owned<cl_context> context, Owned<cl_command_queue> queue,
                                            shader::Capabilities capabilities) {
    return std::make_unique<OpenClDriver>(std::move(context), std::move(queue), std::move(capabilities));
}

}  // namespace moeblas::impl::opencl
