#include <algorithm>

#include "builder_casters.h"
#include "errors.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tilewire;
using namespace tilewire::ir;
using namespace tilewire::ir::build;

namespace {

/// One inlined call: a frame that lacks only its span.
struct Site {
  Frame frame;
};

/// Handles that Python passes back. The builder owns what they point to.
struct RegionHandle {
  Region* region;
};

struct OpHandle {
  Op* op;
};

Operand literal(nb::handle number) {
  if (PyBool_Check(number.ptr())) return Operand::loose_bool(number.is(nb::bool_(true)));
  if (PyFloat_Check(number.ptr())) return Operand::loose_float(PyFloat_AsDouble(number.ptr()));
  if (std::int64_t small = 0; nb::try_cast(number, small)) return Operand::loose_integer(small);
  if (std::uint64_t large = 0; nb::try_cast(number, large)) return Operand::loose_integer(large);
  throw Error(ErrorKind::value, "This constant does not fit any integer dtype");
}

nb::object constant_of(const Operand& operand) {
  if (!operand.constant) return nb::none();
  const auto whole = operand.integer();
  if (!whole) return nb::float_(to_double(*operand.constant));
  if (operand.dtype() == DType::bool_) return nb::bool_(*whole != 0);
  if (*whole < 0) return nb::int_(static_cast<std::int64_t>(*whole));
  return nb::int_(static_cast<std::uint64_t>(*whole));
}

void bind_operand(nb::module_& module) {
  nb::class_<Operand>(module, "Operand")
      .def_static("literal", &literal, "number"_a)
      .def_prop_ro("dtype", &Operand::dtype)
      .def_prop_ro("shape", &Operand::shape)
      .def_prop_ro("rank", &Operand::rank)
      .def_prop_ro("constant", &constant_of,
                   nb::sig("def constant(self) -> bool | int | float | None"))
      .def_ro("loose", &Operand::loose)
      .def_prop_ro(
          "is_multicast",
          [](const Operand& x) { return x.type.is_array() && multicast_of(x.value) != nullptr; })
      .def_ro("static_shape", &Operand::static_shape)
      .def("same_type", &same_type)
      .def("can_merge", [](const Operand& x, const Operand& y) { return x.type == y.type; })
      .def("with_common_axes", &with_common_axes)
      .def("with_run_time_axes",
           [](Operand x) {
             std::ranges::fill(x.static_shape, std::nullopt);
             std::ranges::fill(x.static_strides, std::nullopt);
             return x;
           })
      .def("same_value", &same_value)
      .def("__str__", [](const Operand& operand) { return describe(operand); });
}

void bind_control_flow(nb::module_& module, nb::class_<Builder>& builder) {
  nb::class_<RegionHandle>(module, "Region")
      .def("is_same",
           [](RegionHandle self, RegionHandle other) { return self.region == other.region; });
  nb::class_<OpHandle>(module, "Op").def("region", [](OpHandle self, std::size_t i) {
    return RegionHandle{&self.op->region(i)};
  });
  builder
      .def_prop_rw(
          "region", [](Builder& self) { return RegionHandle{&self.region()}; },
          [](Builder& self, RegionHandle handle) { self.move_to(*handle.region); })
      .def_prop_ro("nesting", &Builder::nesting)
      .def("can_see", &Builder::can_see)
      .def("begin_if", [](Builder& self,
                          const Operand& condition) { return OpHandle{&self.begin_if(condition)}; })
      .def("begin_for",
           [](Builder& self, const Operand& start, const Operand& stop, const Operand& step) {
             return OpHandle{&self.begin_for(start, stop, step)};
           })
      .def("counter", [](Builder& self,
                         OpHandle loop) { return self.operand_for(loop.op->region().argument(0)); })
      .def("begin_loop", [](Builder& self) { return OpHandle{&self.begin_loop()}; })
      .def("carry", [](Builder& self, OpHandle loop,
                       const Operand& initial) { return self.carry(*loop.op, initial); })
      .def("add_result", [](Builder& self, OpHandle handle,
                            const Operand& like) { return self.add_result(*handle.op, like); })
      .def("terminate",
           [](Builder& self, RegionHandle handle, OpCode code,
              const std::vector<std::optional<Operand>>& operands) {
             self.terminate(*handle.region, code, operands);
           })
      .def("mark", [](Builder& self) { return OpHandle{self.mark()}; })
      .def("enclose_in_loop",
           [](Builder& self, OpHandle mark) { return OpHandle{&self.enclose_in_loop(mark.op)}; })
      .def("discard", [](Builder& self, OpHandle handle) { self.discard(*handle.op); });
}

}  // namespace

void bind_builder(nb::module_& module) {
  bind_operand(module);
  const nb::class_<Site> site(module, "Site");
  nb::class_<Builder> builder(module, "Builder");
  builder.def(nb::init<std::string, Hints, int>(), "name"_a, "hints"_a, "n_pes"_a = 0)
      .def("add_scalar",
           [](Builder& self, std::string name, DType dtype) {
             return self.add_parameter(Type::scalar(dtype), std::move(name));
           })
      .def("add_team",
           [](Builder& self, std::string name, int members) {
             return self.add_parameter(Type::team(members), std::move(name));
           })
      .def("add_array",
           [](Builder& self, std::string name, bool is_list, DType dtype, int rank,
              DType index_dtype, bool aligned, std::uint32_t unit_strides,
              std::uint32_t aligned_strides, StaticAxes shape, StaticAxes strides,
              bool is_restrict) {
             const Type type = (is_list ? Type::list : Type::array)(dtype, rank, index_dtype);
             return self.add_parameter(type, std::move(name),
                                       {aligned, unit_strides, aligned_strides, is_restrict},
                                       std::move(shape), std::move(strides));
           })
      .def("finish", &Builder::finish)
      .def("suggest_name", &Builder::suggest_name)
      .def("call_site",
           [](Builder& self, const nb::bytes& file, std::string function) {
             return Site{{.file = {file.c_str(), file.size()},
                          .function = std::move(function),
                          .caller = self.location()}};
           })
      .def(
          "locate",
          [](Builder& self, const Site& site, int line, int column, int last_line, int end_column) {
            const Frame& call = site.frame;
            self.set_location(std::make_shared<const Frame>(
                Frame{call.file, call.function, line, column, last_line, end_column, call.caller}));
          })
      .def_prop_ro(
          "location", [](Builder& self) { return python::to_python(self.location()); },
          nb::sig("def location(self) -> tilewire._errors.Location | None"));
  bind_control_flow(module, builder);
  bind_builder_operations(module, builder);
  bind_builder_channels(module, builder);
}
