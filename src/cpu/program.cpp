#include "cpu/program.h"

#include <mutex>

#include "cpu/compile/lower.h"
#include "cpu/monitors/monitored_launch.h"
#include "cpu/schedule/scheduler.h"
#include "cpu/world_state.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

/// Bounds a polling loop where no world gives a timeout.
constexpr double kDefaultTimeoutSeconds = 60;

std::vector<std::byte> preamble_with(const Code& code, std::span<const ir::Argument> arguments,
                                     int pe) {
  std::vector<std::byte> preamble = code.preamble;
  for (std::int32_t i = 0; i < std::ssize(arguments); ++i) {
    const ir::Argument& argument = arguments[i];
    const Parameter& parameter = code.parameters[i];
    std::byte* place = preamble.data() + parameter.slot;
    if (parameter.type.is_tile()) {
      std::memcpy(place, &argument.scalar, byte_width(parameter.type.dtype));
    } else if (parameter.type.is_array()) {
      reinterpret_cast<ArrayView*>(place)->assign(argument.array, i, pe);
    } else if (parameter.type.is_team()) {
      *reinterpret_cast<const ir::Team**>(place) = argument.team;
    } else {
      const auto length = static_cast<std::int32_t>(argument.list.size());
      *reinterpret_cast<ListView*>(place) = {argument.list.data(), length, i};
    }
  }
  return preamble;
}

/// An allocation counts once, however many arguments lie in it.
void count_epochs(const Code& code, std::span<const ir::Argument> arguments) {
  std::vector<std::pair<std::uint32_t*, std::uint32_t>> updates;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!code.parameters[i].counts_epoch) continue;
    const bool is_array = code.parameters[i].type.is_array();
    for (const auto& array : is_array ? std::span(&arguments[i].array, 1) : arguments[i].list) {
      if (array.symmetric)
        updates.emplace_back(array.symmetric->epoch, *array.symmetric->epoch + 1);
    }
  }
  for (const auto& [epoch, value] : updates) *epoch = value;
}

void check_launch(const Code& code, std::size_t argument_count, ir::Grid grid,
                  const WorldState* world) {
  if (argument_count != code.parameters.size()) {
    throw Error(ErrorKind::argument_type,
                format("kernel '{}' takes {} arguments, not {}", code.kernel_name,
                       code.parameters.size(), argument_count));
  }
  if (code.needs_world && world == nullptr) {
    throw Error(
        ErrorKind::comm,
        format("kernel '{}' communicates, so it must be launched by a PE", code.kernel_name),
        code.location);
  }
  const double blocks = 1.0 * grid[0] * grid[1] * grid[2];
  if (grid[0] < 0 || grid[1] < 0 || grid[2] < 0 || blocks > 0x1p62) {
    throw Error(ErrorKind::argument_value,
                format("the grid ({}) must have from 0 to 2^62 blocks", join(grid)));
  }
  if (code.cooperative && blocks > static_cast<double>(resident_limit(code))) {
    throw Error(
        ErrorKind::argument_value,
        format("the cooperative kernel '{}' has a grid of {:.0f} blocks, but only {} can be "
               "resident at once",
               code.kernel_name, blocks, resident_limit(code)));
  }
}

}  // namespace

/// Made for the first launch that is monitored.
struct Program::Probed {
  std::once_flag made;
  std::shared_ptr<const Code> code;
};

Program::Program(const ir::Kernel& kernel)
    : code_(std::make_shared<Code>(lower(kernel))), probed_(std::make_shared<Probed>()) {}

void Program::launch(std::span<const ir::Argument> arguments, ir::Grid grid,
                     const LaunchOptions& options) const {
  check_launch(*code_, arguments.size(), grid, options.world);
  WorldState* const world = options.world;
  if (world != nullptr) world->rendezvous.throw_if_dead(options.pe);
  const LaunchContext context{
      code_.get(), grid, world, options.pe,
      world != nullptr ? world->rendezvous.timeout_seconds() : kDefaultTimeoutSeconds};
  const std::vector<std::byte> preamble = preamble_with(*code_, arguments, options.pe);
  if (is_monitored(context, options)) {
    std::call_once(probed_->made,
                   [this] { probed_->code = std::make_shared<Code>(with_probes(*code_)); });
    run_monitored(context, probed_->code, arguments, preamble, options);
  } else {
    run_grid(context, preamble, options.poll);
  }
  if (world != nullptr) world->quiet();
  count_epochs(*code_, arguments);
}

std::int64_t Program::resident_blocks() const { return resident_limit(*code_); }

}  // namespace tilewire::cpu
