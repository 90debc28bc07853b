#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "cuda/compile.h"
#include "ir/ir.h"

namespace tilewire::cuda {

/// A generated kernel's parameters are, in order: the IR's own, each array as its address, extents
/// and strides; the grid; in a world, the `World` and a `Symmetric` for each of `symmetric`; with
/// collectives, their scratch and its `Symmetric`; and the tensor maps.
struct Interface {
  struct Map {
    std::size_t parameter;
    std::vector<std::size_t> axes;  // innermost first
    ir::Shape box;                  // by the array's axes
    bool stores;

    bool operator==(const Map&) const = default;
  };

  /// An operation that can fail. A failure names it by its index.
  struct Site {
    Location location;
    std::string array;
    ir::Compare compare;
  };

  std::vector<ir::Type> parameters;
  int n_pes = 0;  // zero if the kernel does not use its world
  std::vector<std::size_t> symmetric;
  bool collectives = false;
  std::vector<Map> maps;
  std::vector<Site> sites;
};

/// What the PEs of a collective must agree on, in the 32 bits that travel with it.
std::uint32_t collective_signature(const ir::Op& collective);
std::string describe_signature(std::uint32_t signature);

}  // namespace tilewire::cuda
