#include "runtime/gpu_launch.h"

#include <algorithm>

#include "comm/gpu/gpu_world.h"
#include "cuda/launch/interface.h"
#include "runtime/channel_uses.h"
#include "runtime/gpu_resources.h"
#include "runtime/timeline.h"
#include "support/format.h"

namespace tilewire::runtime {
namespace {

comm::GpuWorld* world_of(const Place& place) {
  return static_cast<comm::GpuWorld*>(place.pe.world);
}

const LoadedFunction& load(const Variant& variant, const Place& place, GpuResources& shared) {
  std::atomic<const LoadedFunction*>& slot = variant.loaded[place.device.gpu];
  if (const LoadedFunction* loaded = slot.load(std::memory_order_acquire)) return *loaded;
  const auto load_code = [&] { slot = &shared.load(*variant.gpu_program); };
  if (comm::GpuWorld* world = world_of(place)) {
    world->load(place.pe.index, variant.kernel.name, load_code);
  } else {
    load_code();
  }
  return *slot;
}

/// One launch, from its checks to `cuLaunchKernelEx`.
class GpuLaunch {
 public:
  GpuLaunch(const Variant& variant, const Place& place, Arguments& arguments, const ir::Grid& grid,
            const LaunchOptions& options)
      : variant_(variant),
        program_(*variant.gpu_program),
        place_(place),
        arguments_(arguments),
        grid_(grid),
        options_(options),
        world_(world_of(place)),
        pe_(place.pe.index),
        shared_(GpuResources::get(place.device.gpu)),
        context_(shared_.gpu),
        loaded_(load(variant, place, shared_)) {}

  void run() {
    const bool counted = program_.schedule == ir::Schedule::dynamic_persistent;
    const bool persistent = program_.schedule != ir::Schedule::direct;
    const bool cooperative = variant_.kernel.hints.cooperative;
    const bool has_lists = std::ranges::any_of(
        arguments_.values(), [](const ir::Argument& value) { return !value.list.empty(); });
    const bool observed = !program_.interface->marks.empty();
    // The plainest launch asks the driver nothing.
    if (world_ || persistent || cooperative || has_lists || observed) {
      graph_ = driver::capturing_graph(options_.stream);
    }
    if (persistent || cooperative) {
      sm_count_ = shared_.gpu.sm_count_of(options_.stream, graph_ != nullptr);
      resources_.resident_ctas = loaded_.blocks_per_sm * sm_count_;
    }
    if (cooperative) check_grid_is_resident();
    if (counted) resources_.counter = shared_.counter(options_.stream, graph_);
    if (observed) observe();
    resources_.insists_on_clusters = variant_.kernel.hints.num_ctas > 1;
    resources_.nowhere = shared_.nowhere();
    resources_.encode_map = encode_tensor_map;
    resources_.upload = [this](std::span<const std::int64_t> words) {
      return uploads_.emplace_back(shared_.upload(words, options_.stream)).get();
    };
    resources_.workspace = [this](std::size_t bytes) {
      has_workspace_ = true;
      return shared_.workspace(bytes, options_.stream, graph_);
    };
    world_ ? enqueue_in_world() : enqueue();
  }

 private:
  void observe() {
    timeline_ = Timeline::current();
    if (timeline_) {
      resources_.observation = timeline_->log_of(place_.device.gpu)
                                   .admit(timeline_->begin_launch(place_, arguments_),
                                          variant_.gpu_program, pe_, graph_);
    }
    if (const std::optional<std::uint64_t> seed = place_.delay_seed()) {
      // By thread, so that a PE's delays do not depend on the pace of the others.
      thread_local std::uint64_t launches = 0;
      resources_.observation.delay_seed =
          (*seed * sync::kMaxPes + pe_) * 0x9e3779b97f4a7c15 + (++launches << 32);
    }
  }

  void check_grid_is_resident() const {
    const double blocks = 1.0 * grid_[0] * grid_[1] * grid_[2];
    if (blocks <= resources_.resident_ctas) return;
    throw Error(ErrorKind::argument_value,
                format("The cooperative kernel {} has a grid of {:.0f} blocks, but only {} can be "
                       "resident on the stream's {} SMs",
                       variant_.kernel.name, blocks, resources_.resident_ctas, sm_count_));
  }

  void enqueue_in_world() {
    resources_.world =
        world_->kernel_view(pe_, variant_.id,
                            [program = variant_.gpu_program, seconds = world_->timeout_seconds()](
                                const device::Failure& failure, int pe) {
                              return cuda::explain(*program, failure, pe, seconds);
                            });
    resources_.everyone = variant_.usage.has_collectives
                              ? &world_->team_for_collectives(pe_, graph_ != nullptr)
                              : &world_->whole_team(pe_);
    resources_.collective_slots = cuda::collective_slots(world_->smallest_sm_count(pe_));
    if (const device::Network* network = world_->network(pe_)) resources_.network = *network;
    if (program_.interface->emulates_link) {
      resources_.link = world_->emulated_link(pe_).value_or(device::LinkModel{});
      resources_.link_clocks =
          world_->find_symmetric(pe_, {reinterpret_cast<std::byte*>(resources_.link.clocks), 1});
    }
    if (graph_) keep_symmetric_memory();
    std::pmr::vector<comm::ChannelUse> uses(arguments_.arena());
    if (world_->holds_launches() && (variant_.usage.needs_world || variant_.usage.can_wait)) {
      find_channel_uses(variant_, place_.pe, arguments_, uses);
    }
    world_->submit(pe_,
                   {.stream = options_.stream,
                    .graph = graph_,
                    .can_wait = variant_.usage.can_wait,
                    .is_serialized = is_serialized(),
                    .uses = uses,
                    .kernel = variant_.id},
                   [this] { enqueue(); });
  }

  /// A graph holds the addresses of a launch for as long as it lives.
  void keep_symmetric_memory() {
    const auto keep = [&](void* address) { world_->keep_for_graphs(pe_, address); };
    for (std::size_t i = 0; i < arguments_.values().size(); ++i) {
      for (const ir::ArrayArgument& array : arguments_.arrays_of(i)) keep(array.data);
      if (const ir::Team* team = arguments_.values()[i].team) keep(team->scratch);
    }
    if (resources_.link_clocks != nullptr) keep(resources_.link.clocks);
  }

  void enqueue() {
    const auto keep_uploads = [&] {
      for (auto& upload : uploads_) shared_.keep(std::move(upload), options_.stream, graph_);
    };
    try {
      cuda::invoke(program_, arguments_.values(), grid_, resources_,
                   [this](const auto&... launch) { submit(launch...); });
    } catch (...) {
      keep_uploads();  // their copies are on the stream all the same
      throw;
    }
    keep_uploads();
  }

  void submit(const std::array<unsigned, 3>& blocks, bool in_clusters, void** parameters) const {
    using Id = driver::LaunchAttributeId;
    std::array<driver::LaunchAttribute, 2> attributes;
    unsigned count = 0;
    if (variant_.kernel.hints.cooperative) {
      // It keeps other kernels from taking the SMs. A partition's are its own already.
      if (sm_count_ == shared_.gpu.properties.sm_count)
        attributes.at(count++) = {Id::cooperative, {1}};
    } else if (may_start_early()) {
      attributes.at(count++) = {Id::programmatic_serialization, {1}};
    }
    if (in_clusters) attributes.at(count++) = {Id::cluster_size, {2, 1, 1}};
    const driver::LaunchConfig config{.blocks = {blocks[0], blocks[1], blocks[2]},
                                      .threads = {static_cast<unsigned>(program_.threads), 1, 1},
                                      .shared_bytes = static_cast<unsigned>(program_.shared_bytes),
                                      .stream = options_.stream,
                                      .attributes = attributes.data(),
                                      .attribute_count = count};
    driver::cuda().launch(&config, loaded_.function, parameters, nullptr);
  }

  /// Starting before the previous kernel ends is a permission, so it can always be declined. It is
  /// where the kernel could get too soon to what the runtime orders: a list, an epoch, any scratch.
  [[nodiscard]] bool may_start_early() const {
    return options_.programmatic_dependent_launch && shared_.gpu.properties.sm >= 90 &&
           uploads_.empty() &&
           (program_.interface->orders_itself || (!has_workspace_ && !is_serialized()));
  }

  [[nodiscard]] bool is_serialized() const {
    return variant_.usage.has_collectives ||
           std::ranges::any_of(variant_.usage.parameters, &passes::ParameterUsage::counts_epoch);
  }

  const Variant& variant_;
  const cuda::Program& program_;
  const Place& place_;
  Arguments& arguments_;
  const ir::Grid& grid_;
  const LaunchOptions& options_;
  comm::GpuWorld* world_;
  int pe_;
  GpuResources& shared_;
  driver::ContextScope context_;
  const LoadedFunction& loaded_;

  std::shared_ptr<Timeline> timeline_;  // keeps its log until the kernel is on the stream
  driver::Graph graph_ = nullptr;
  int sm_count_ = 0;
  bool has_workspace_ = false;
  cuda::LaunchResources resources_;
  std::vector<std::shared_ptr<const void>> uploads_;
};

}  // namespace

void launch_on_gpu(const Variant& variant, const Place& place, Arguments& arguments,
                   const ir::Grid& grid, const LaunchOptions& options) {
  GpuLaunch(variant, place, arguments, grid, options).run();
}

std::int64_t prepare_on_gpu(const Variant& variant, const Place& place) {
  GpuResources& shared = GpuResources::get(place.device.gpu);
  const comm::GpuWorld* world = world_of(place);
  const int sm_count = world ? shared.gpu.sm_count_of(world->stream(place.pe.index), false)
                             : shared.gpu.properties.sm_count;
  const std::int64_t resident = std::int64_t{sm_count} * load(variant, place, shared).blocks_per_sm;
  if (!world) return resident;
  return cuda::most_cooperative_blocks(
      *variant.gpu_program, resident,
      cuda::collective_slots(world->smallest_sm_count(place.pe.index)));
}

}  // namespace tilewire::runtime
