#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "cuda/compile.h"
#include "ir/ir.h"
#include "trace/recorder.h"

namespace tilewire::cuda {

/// Exported cubins carry this. It goes up with every change in what a compiled kernel shares with
/// its launch or its peers: the parameters, abi.h, and the collectives' scratch.
inline constexpr int kLaunchVersion = 2;

/// What a generated kernel takes, and what it can report. parameters.h gives the order.
struct Interface {
  struct Map {
    /// What TMA takes the elements for: mere bits, float32 that it rounds to tfloat32, or floats to
    /// add.
    enum class Elements : std::uint8_t { bits, rounded, floats };

    std::size_t parameter;
    std::vector<std::size_t> axes;  // innermost first
    ir::Shape box;                  // by the array's axes
    bool stores;
    bool is_seed;  // it describes no array; the kernel makes maps of its own from it
    Elements elements;

    bool operator==(const Map&) const = default;
  };

  /// An operation that can fail. A failure names it by its index.
  struct Site {
    Location location;
    std::string array;
    ir::Compare compare;
    std::string text;
  };

  /// A place where an observed kernel records an event.
  struct Mark {
    /// What the role has done since its last event; absent if that makes no span.
    std::optional<trace::Source> source;
    ir::Role role;
  };

  std::vector<ir::Type> parameters;
  int n_pes = 0;  // zero if the kernel does not use its world
  std::vector<std::size_t> symmetric;
  bool takes_everyone = false;
  bool calls_nvshmem = false;  // never in an exported kernel
  bool emulates_link = false;  // likewise
  /// It has transfers enough for every CTA that can be resident, however few its blocks.
  bool fills_sms = false;
  /// Its blocks may wait for later ones, and so cannot share the slots of a team's scratch.
  bool needs_slot_each = false;
  /// It waits for the previous kernel before it touches an epoch or the runtime's scratch. Exported
  /// kernels do not say.
  bool orders_itself = false;
  std::vector<Map> maps;
  int map_switches = 0;  // each has slots in memory that the launch lends
  std::vector<Site> sites;
  std::vector<Mark> marks;
};

}  // namespace tilewire::cuda
