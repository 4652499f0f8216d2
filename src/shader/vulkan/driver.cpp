// Pipelines and dispatches. All of a kernel's arguments are push constants, so a dispatch allocates nothing.
#include "shader/vulkan/driver.hpp"

#include <bit>

#include "shader/runtime/context.hpp"
#include "shader/runtime/embedded.hpp"

namespace moeblas::impl::vulkan {
namespace {

using shader::Arithmetic;
using shader::Params;
using shader::Program;

constexpr uint32_t kPushBytes = Params::kMostBytes;

class Pipeline final : public shader::Kernel {
public:
    Pipeline(const Program& program, Queue& queue, VkPipelineLayout layout, Owned<VkPipeline> pipeline)
        : Kernel(program),
          queue_(queue),
          layout_(layout),
          pipeline_(std::move(pipeline)),
          pointers_(program.pointers) {}
    ~Pipeline() override { queue_.drain(); }

    void launch(const Params& params, int64_t groups, int64_t group_operations, Stream stream) const override {
        const Api& vk = *queue_.handles().api;
        std::array<uint64_t, kPushBytes / 8> push{};
        for (uint32_t i = 0; i < pointers_; ++i) {
            const Address& at = params.pointers[i];
            const VkBufferDeviceAddressInfo info{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr,
                                                 static_cast<VkBuffer>(at.base)};
            if (at.base != nullptr) push[i] = vk.GetBufferDeviceAddress(queue_.handles().device, &info) + at.offset;
        }
        std::memcpy(&push[pointers_], params.words.data(),
                    std::min<size_t>(sizeof(params.words), kPushBytes - 8 * pointers_));
        // On the default stream, a grid that is too much for one submission runs a few rows at a time.
        const int64_t at_once =
            stream != nullptr ? INT32_MAX : std::max<int64_t>(queue_.submission_operations() / group_operations, 1);
        const shader::Grid2 grid(groups, at_once);
        const auto rows = static_cast<uint32_t>(std::clamp<int64_t>(at_once / grid.x, 1, grid.y));
        uint32_t first_row = 0;
        const auto record = [&](VkCommandBuffer commands) {
            const VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_SHADER_WRITE_BIT,
                                         VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
            vk.CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                                  0, 1, &memory, 0, nullptr, 0, nullptr);
            vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline_.get());
            vk.CmdPushConstants(commands, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushBytes, push.data());
            vk.CmdDispatchBase(commands, 0, first_row, 0, grid.x, std::min(rows, grid.y - first_row), 1);
        };
        for (; first_row < grid.y; first_row += rows) {
            if (stream != nullptr) record(static_cast<VkCommandBuffer>(stream));
            if (stream == nullptr) queue_.record(group_operations * grid.x * rows, record);
        }
    }

private:
    Queue& queue_;
    VkPipelineLayout layout_;
    Owned<VkPipeline> pipeline_;
    uint32_t pointers_;
};

class VulkanDriver final : public shader::Driver {
public:
    VulkanDriver(Handles handles, Offer offer)
        : capabilities_(std::move(offer.capabilities)), queue_(std::move(handles), offer.submission_operations) {
        const VkPushConstantRange range{VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushBytes};
        layout_ = create(device_, vk_.CreatePipelineLayout, vk_.DestroyPipelineLayout,
                         {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                          .pushConstantRangeCount = 1,
                          .pPushConstantRanges = &range},
                         "creating a pipeline layout");
        if (capabilities_.arithmetic != Arithmetic::kMatrix) return;
        const std::string obstacle = probe(capabilities_.fragment);
        if (obstacle.empty()) return;
        if (offer.tier_is_forced)
            fail(MOEBLAS_UNSUPPORTED, "{} cannot run the matrix tier: {}", capabilities_.name, obstacle);
        capabilities_.arithmetic = Arithmetic::kDot;
        capabilities_.tier = "dot";
    }

    const shader::Capabilities& capabilities() const override { return capabilities_; }

    void* allocate(int64_t bytes) override {
        if (bytes > capabilities_.largest_allocation) {
            fail(MOEBLAS_OUT_OF_MEMORY, "{} bytes are more than the {} that one buffer on {} can hold", bytes,
                 capabilities_.largest_allocation, capabilities_.name);
        }
        return queue_.allocate(bytes);
    }
    void free(void* base) noexcept override { queue_.free(static_cast<VkBuffer>(base)); }
    void write(Address to, const void* from, int64_t bytes) override { queue_.write(to, from, bytes); }
    void read(Address from, void* to, int64_t bytes) override { queue_.read(from, to, bytes); }
    void wait(Stream stream) override {
        require(stream == nullptr,
                "on Vulkan, the stream must be NULL: a command buffer is for its owner to submit and wait for");
        queue_.wait();
    }
    void measure_time(const std::function<void(Stream)>& work, std::span<double> seconds) override {
        queue_.measure_time(work, seconds);
    }

    std::string code(const Program& program) const override { return std::string(module_of(program)); }

    // The names are those of CMakeLists.txt.
    std::string_view module_of(const Program& program) const {
        const char* arithmetic = "float";
        if (program.arithmetic == Arithmetic::kDot)
            arithmetic = capabilities_.arithmetic == Arithmetic::kFloat ? "emulated" : "dot";
        if (program.arithmetic == Arithmetic::kMatrix)
            arithmetic = program.constants[shader::kFragmentK] < 16 && program.source != "probe" ? "shallow" : "matrix";
        return shader::find_file(shader::vulkan_files(), fmt::format("{}.{}", program.source, arithmetic));
    }

    std::unique_ptr<shader::Kernel> compile(const Program& program, std::string& binary) override {
        const std::string_view words = module_of(program);
        const Owned<VkShaderModule> module = create(device_, vk_.CreateShaderModule, vk_.DestroyShaderModule,
                                                    {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                                     .codeSize = words.size(),
                                                     .pCode = reinterpret_cast<const uint32_t*>(words.data())},
                                                    "loading a shader");
        const Owned<VkPipelineCache> cache = create(device_, vk_.CreatePipelineCache, vk_.DestroyPipelineCache,
                                                    {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                                     .initialDataSize = binary.size(),
                                                     .pInitialData = binary.data()},
                                                    "loading a pipeline cache");
        std::array<VkSpecializationMapEntry, std::tuple_size_v<shader::Constants>> entries{};
        for (uint32_t id = 0; id < entries.size(); ++id) entries[id] = {id, 4 * id, 4};
        const VkSpecializationInfo constants{entries.size(), entries.data(), sizeof(program.constants),
                                             program.constants.data()};
        const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes{
            VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr,
            program.constants[shader::kLanes]};
        VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                         .flags = VK_PIPELINE_CREATE_DISPATCH_BASE_BIT,
                                         .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                   .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                   .module = module.get(),
                                                   .pName = "main",
                                                   .pSpecializationInfo = &constants},
                                         .layout = layout_.get()};
        if (program.arithmetic == Arithmetic::kMatrix) {
            info.stage.pNext = &lanes;
            info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
        }
        VkPipeline made = nullptr;
        check(vk_.CreateComputePipelines(device_, cache.get(), 1, &info, nullptr, &made), "compiling a kernel");
        Owned<VkPipeline> pipeline(made, [this](VkPipeline old) { vk_.DestroyPipeline(device_, old, nullptr); });

        size_t size = 0;
        check(vk_.GetPipelineCacheData(device_, cache.get(), &size, nullptr), "reading a pipeline cache");
        binary.resize(size);
        check(vk_.GetPipelineCacheData(device_, cache.get(), &size, binary.data()), "reading a pipeline cache");
        return std::make_unique<Pipeline>(program, queue_, layout_.get(), std::move(pipeline));
    }

private:
    // Fills in the rest of a fragment from what kernels/probe.inc finds. Returns what rules out the matrix tier, if
    // anything.
    std::string probe(shader::Fragment& fragment) {
        const uint32_t size = fragment.n * fragment.m;
        const uint32_t elements = size / fragment.lanes;
        Program program{"probe", 1, Arithmetic::kMatrix, shader::group_constants(fragment.lanes, 0, 0, size)};
        shader::set_fragment(program.constants, fragment);
        std::string binary;
        std::unique_ptr<shader::Kernel> kernel;
        try {
            kernel = compile(program, binary);
        } catch (const Error& error) {
            return error.what();
        }
        std::vector<uint32_t> found(8 * fragment.lanes + 2);
        const shader::Memory memory(allocate(4 * std::ssize(found)), {this});
        shader::launch(*kernel, shader::PeakParams{.memory = {memory.get()}, .rounds = 4097}, 1, nullptr);
        read({memory.get()}, found.data(), 4 * std::ssize(found));

        const auto note = [&](uint32_t place, uint32_t index, uint32_t& channels, uint32_t& tokens) {
            channels |= place / fragment.m << 4 * index;
            tokens |= place % fragment.m << 4 * index;
        };
        for (uint32_t i = 0; i < elements; ++i) note(found[i], i, fragment.element_channels, fragment.element_tokens);
        for (uint32_t bit = 0; 1U << bit < fragment.lanes; ++bit)
            note(found[8 << bit], bit, fragment.lane_channels, fragment.lane_tokens);
        fragment.fuses_exactly = found.back() == 1;

        // The kernels can follow any order in which each bit of a lane and an element stands for a bit of its place.
        bool regular = found[8 * fragment.lanes] == elements;
        std::vector<bool> seen(size);
        for (uint32_t i = 0; regular && i < size; ++i) {
            const uint32_t lane = i / elements;
            uint32_t place = found[i % elements];
            for (uint32_t rest = lane; rest != 0; rest &= rest - 1) {
                const uint32_t part = found[8 << std::countr_zero(rest)];
                regular = regular && (place & part) == 0;
                place |= part;
            }
            regular = regular && place == found[8 * lane + i % elements] && place < size && !seen[place];
            if (regular) seen[place] = true;
        }
        return regular ? "" : "it deals out a matrix to its lanes in an irregular order";
    }

    shader::Capabilities capabilities_;
    Queue queue_;
    const Api& vk_ = *queue_.handles().api;
    VkDevice device_ = queue_.handles().device;
    Owned<VkPipelineLayout> layout_;
};

}  // namespace

std::unique_ptr<shader::Driver> make_driver(Handles handles, Offer offer) {
    return std::make_unique<VulkanDriver>(std::move(handles), std::move(offer));
}

}  // namespace moeblas::impl::vulkan
