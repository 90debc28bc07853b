#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "binder.h"
#include "runtime/aliasing.h"
#include "runtime/launch.h"
#include "runtime/network_use.h"

namespace tilewire::python {

/// What serves one key of arguments.
struct Specialisation {
  using Variants = std::map<ir::Aliasing, std::shared_ptr<const runtime::Variant>>;

  runtime::AliasFinder find_aliasing;
  bool needs_world = false;
  /// None, or the function that gives the implicit arguments for the explicit ones.
  nanobind::object implicit_arguments;
  /// Only in a world that spans a network.
  std::optional<runtime::NetworkUse> network;
  Variants variants;
  Variants unlinked_variants;  // for its launches that do not need the network
};

/// The part of a `ct.kernel` that a launch needs. The GIL guards it.
struct Dispatcher {
  struct KeyHash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  Signature signature;
  /// A trace outside any world has failed for want of the number of PEs.
  bool counts_pes = false;
  std::unordered_map<std::string, Specialisation, KeyHash, std::equal_to<>> specialisations;
};

/// Holds the dispatcher of `kernel` alive.
nanobind::object dispatcher_of(nanobind::handle kernel);

/// One call of a kernel: its arguments, its place and its variant.
class Dispatch {
 public:
  Dispatch(nanobind::handle kernel, nanobind::handle values);

  /// Has the kernel compile it if there is none. One that communicates outside any world joins
  /// NVSHMEM's PEs, if the process has started it. Call it once.
  const runtime::Variant& variant_on(Device device);

  [[nodiscard]] Binder& binder() { return binder_; }
  [[nodiscard]] const runtime::Place& place() const { return place_; }

 private:
  using Entry = std::pair<const std::string, Specialisation>;

  template <class... More>
  nanobind::object ask_kernel(const char* method, std::string_view key,
                              const std::optional<cuda::Target>& target, const More&... more) const;
  Entry& specialise();
  Entry& specialise_outside_world();
  bool join_nvshmem();

  nanobind::handle kernel_;
  nanobind::handle values_;
  nanobind::object held_;
  Dispatcher& dispatcher_;
  Binder binder_;
  runtime::Place place_;
};

}  // namespace tilewire::python
