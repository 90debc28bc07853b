#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <utility>
#include <vector>

#include "arrays.h"
#include "comm/world.h"
#include "passes/usage.h"
#include "runtime/arguments.h"

namespace tilewire::python {

/// What an annotation asks of an argument. It is `tilewire._signature.Rule`.
struct Rule {
  Rule() = default;
  explicit Rule(nanobind::handle rule);

  bool constant = false;
  DType integer_dtype = DType::int32;
  runtime::ArrayOptions array;
  runtime::ArrayOptions list_element;
  /// For a tuple: a rule for each item, or with `repeats` one for all. Otherwise its items follow
  /// this rule itself.
  std::vector<Rule> items;
  bool has_items = false;
  bool repeats = false;
};

struct Signature {
  std::string function;
  std::vector<std::string> names;
  std::vector<Rule> rules;
};

/// Turns Python arguments into `runtime::Arguments`, and on request also into the descriptions that
/// the front end takes. One walk does both, so the key holds exactly what the front end is told.
class Binder {
 public:
  /// `kernel` is the `ct.kernel`, which numbers the constants that do not fit a word of the key.
  Binder(nanobind::handle kernel, const Signature& signature, nanobind::handle arguments,
         bool describe);

  /// Adds the arguments that the kernel takes beyond those of its signature.
  void bind_implicit(const nanobind::tuple& values);

  /// Tells torch's autograd which tensors a kernel with that `usage` changes.
  void note_writes(const passes::Usage& usage) const;

  /// As if `team` were among the arguments.
  void name_pe_of(const comm::Team& team);

  /// The PE that the launch belongs to: that of its teams, else that of its symmetric arrays, else
  /// the calling thread's. Among the arrays the thread's own world comes first.
  [[nodiscard]] comm::Pe pe() const {
    return of_teams_.world ? of_teams_ : of_arrays_.world ? of_arrays_ : comm::current_pe();
  }

  runtime::Arguments arguments;
  nanobind::object descriptions;  // a tuple, if they were asked for

 private:
  // Each returns the description, or null if none was asked for.
  nanobind::object bind(nanobind::handle value, const Rule& rule, int depth);
  nanobind::object bind_constant(nanobind::handle value);
  nanobind::object bind_number(nanobind::handle value, const Rule& rule);
  nanobind::object bind_items(nanobind::handle tuple, const Rule& rule, int depth);
  nanobind::object bind_list(nanobind::handle list, const runtime::ArrayOptions& options);
  nanobind::object bind_team(nanobind::handle value);
  nanobind::object bind_other(nanobind::handle value, const Rule& rule, int depth);
  std::optional<ArrayView> read_array(nanobind::handle value);
  void note_world_of(nanobind::handle symmetric_array);
  void add_numbered(nanobind::handle value);

  nanobind::handle kernel_;
  bool describe_;
  comm::Pe of_teams_;
  comm::Pe of_arrays_;
  ArrayReader reader_{arguments.arena()};
  std::pmr::vector<nanobind::object> kept_{arguments.arena()};
  /// Each of torch's tensors, with the number of its parameter.
  std::pmr::vector<std::pair<std::size_t, nanobind::handle>> tensors_{arguments.arena()};
};

}  // namespace tilewire::python
