#include "runtime/launch.h"

#include "comm/gpu/gpu_world.h"
#include "runtime/cpu_world.h"
#include "runtime/gpu_launch.h"
#include "runtime/nvshmem_link.h"
#include "runtime/timeline.h"
#include "support/format.h"

namespace tilewire::runtime {
namespace {

const std::string& parameter_name(const Variant& variant, std::size_t parameter) {
  return variant.kernel.body->argument(parameter)->name;
}

[[noreturn]] void refuse_outside_world(const Variant& variant, const Place& place,
                                       const ir::Op& op) {
  const comm::Pe pe = place.launcher;
  const std::string reason =
      pe.world ? format("its arrays are on {} while PE {} is on {}", place.device.name(), pe.index,
                        pe.world->device(pe.index).name())
               : "it was not launched by a PE; launch it from the function given to ct.comm.run, "
                 "or pass it a team";
  throw Error(ErrorKind::comm,
              format("The kernel {} communicates, but {}", variant.kernel.name, reason),
              op.location);
}

void check_and_find_symmetric(const Variant& variant, const Place& place, Arguments& arguments) {
  const comm::Pe& pe = place.pe;
  if (variant.usage.needs_world && !pe.world) {
    refuse_outside_world(variant, place, *variant.usage.needs_world);
  }
  for (std::size_t i = 0; i < variant.usage.parameters.size(); ++i) {
    const passes::ParameterUsage& usage = variant.usage.parameters[i];
    if (usage.written && arguments.read_only(i)) {
      throw Error(ErrorKind::argument_value,
                  format("Invalid argument \"{}\" of {}(): the kernel writes to it, but it is "
                         "read-only",
                         parameter_name(variant, i), variant.kernel.name));
    }
    if (!usage.needs_symmetric) continue;
    if (!pe.world) refuse_outside_world(variant, place, *usage.needs_symmetric);
    for (ir::ArrayArgument& array : arguments.arrays_of(i)) {
      const Extent extent = extent_of({.data = static_cast<std::byte*>(array.data),
                                       .dtype = variant.kernel.body->argument(i)->type.dtype,
                                       .shape = array.shape,
                                       .strides = array.strides});
      array.symmetric = pe.world->find_symmetric(pe.index, extent);
      if (array.symmetric != nullptr && (array.symmetric->epoch || !usage.counts_epoch)) continue;
      const std::string problem =
          array.symmetric != nullptr
              ? "is in NVSHMEM's heap, which counts no epochs; pass the count as an argument"
              : format("is not a symmetric array of this PE; make it with {}",
                       pe.world->allocators());
      throw Error(ErrorKind::comm,
                  format("PE {}: the argument \"{}\" of {}() {}", pe.index,
                         parameter_name(variant, i), variant.kernel.name, problem),
                  usage.needs_symmetric->location);
    }
  }
}

}  // namespace

Place Place::on(Device device, comm::Pe pe) {
  return {device, pe.world && pe.world->device(pe.index) == device ? pe : comm::Pe{}, pe};
}

std::optional<std::uint64_t> Place::delay_seed() const {
  return pe.world ? static_cast<const comm::GpuWorld*>(pe.world)->delay_seed
                  : debug_options_requested().seed;
}

std::optional<cuda::Target> Place::target() const {
  if (!device.is_gpu()) return std::nullopt;
  const auto* world = static_cast<const comm::GpuWorld*>(pe.world);
  return cuda::Target{
      .sm = driver::Gpu::get(device.gpu).properties.sm,
      .portable = portable_requested(),
      .n_pes = pe.world_size(),
      .system_scope = world && (world->needs_system_scope() || system_scope_requested()),
      .multicast = world && world->has_multicast(pe.index),
      .network = world && world->network(pe.index) ? nvshmem_linkage() : cuda::Network::none,
      .observed = delay_seed() || Timeline::current(),
      .emulates_link = world && world->emulated_link(pe.index)};
}

cuda::Target target_in_world(const std::string& architecture) {
  cuda::Target target = cuda::Target::named(architecture);
  const comm::Pe pe = comm::current_pe();
  if (!pe.world) return target;
  target.n_pes = pe.world->n_pes();
  if (const auto real = Place::on(pe.world->device(pe.index)).target()) {
    target.network = real->network;
    target.system_scope = real->system_scope;
  } else {
    if (unmapped_peers_requested()) target.network = nvshmem_linkage();
    target.system_scope = target.spans_network() || system_scope_requested();
  }
  return target;
}

std::int32_t grid_extent(int axis, std::int64_t extent) {
  constexpr std::int64_t kLargest = (1 << 24) - 1;
  if (extent >= 0 && extent <= kLargest) return static_cast<std::int32_t>(extent);
  throw Error(ErrorKind::argument_value,
              format("Axis {} of the grid must be from 0 to {}, not {}", axis, kLargest, extent));
}

std::shared_ptr<void> note_compile() {
  comm::World* world = comm::current_pe().world;  // wherever the kernel runs, it delays that PE
  return world ? world->rendezvous().compiles().begin() : nullptr;
}

void launch(const Variant& variant, const Place& place, Arguments& arguments, const ir::Grid& grid,
            const LaunchOptions& options) {
  comm::World* world = place.pe.world;
  std::unique_lock<std::recursive_mutex> lock;
  if (world) {
    lock = world->lock(place.pe.index);
    world->throw_if_failed(place.pe.index);
  }
  check_and_find_symmetric(variant, place, arguments);
  if (place.device.is_gpu()) {
    if (debug_options_requested().check) {
      throw Error(
          ErrorKind::argument_value,
          format("The checker runs on the CPU, but {}() has CUDA arrays", variant.kernel.name));
    }
    return launch_on_gpu(variant, place, arguments, grid, options);
  }
  std::optional<trace::Recording> recording;
  if (const auto timeline = Timeline::current())
    recording = timeline->begin_launch(place, arguments);
  variant.cpu_program->launch(arguments.values(), grid,
                              {.world = world ? &static_cast<CpuWorld*>(world)->state() : nullptr,
                               .pe = place.pe.index,
                               .poll = options.poll,
                               .debug = debug_options_requested(),
                               .recording = recording ? &*recording : nullptr});
}

std::int64_t prepare(const Variant& variant, const Place& place) {
  return place.device.is_gpu() ? prepare_on_gpu(variant, place)
                               : variant.cpu_program->resident_blocks();
}

}  // namespace tilewire::runtime
