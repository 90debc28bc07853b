#include <nanobind/stl/function.h>

#include "builder_casters.h"
#include "ir/builder/operations.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tilewire::ir;
using build::Operand;

void bind_builder_operations(nb::module_& module, nb::class_<build::Builder>& builder) {
  nb::class_<build::FloatOptions>(module, "FloatOptions")
      .def(nb::init<std::optional<Rounding>, bool, bool>(), "rounding"_a = nb::none(),
           "flush_to_zero"_a = false, "propagate_nan"_a = false);
  nb::class_<build::Tiling>(module, "Tiling")
      .def(nb::init<Shape, std::optional<build::Axes>, std::optional<Shape>>(), "shape"_a,
           "order"_a = nb::none(), "steps"_a = nb::none());
  nb::class_<build::Access>(module, "Access")
      .def(nb::init<Padding, bool, std::optional<std::int64_t>, bool, Order, Scope>(), "padding"_a,
           "check_bounds"_a, "latency"_a.none(), "allow_tma"_a, "order"_a, "scope"_a);
  nb::class_<build::Elements>(module, "Elements")
      .def(nb::init<Operand, build::Operands, std::optional<Operand>>(), "array"_a, "indices"_a,
           "mask"_a = nb::none());
  nb::class_<build::AxisIndex>(module, "AxisIndex")
      .def(nb::init<Operand, std::optional<std::int64_t>>(), "index"_a, "length"_a = nb::none());
  nb::class_<build::FlagTest>(module, "FlagTest")
      .def(nb::init<Compare, FlagOrdering>(), "compare"_a, "ordering"_a);
  module.def("check_shape", &build::check_shape);
  module.def("complete_tiling", &build::complete_tiling);

  builder.def("truth", &build::truth)
      .def("unary", &build::unary)
      .def("binary", &build::binary)
      .def("wrapping", &build::wrapping)
      .def("positive", &build::positive)
      .def("compare", &build::compare)
      .def("where", &build::where)
      .def("astype", &build::astype, "x"_a, "dtype"_a, "rounding"_a = nb::none())
      .def("bitcast", &build::bitcast)
      .def("assume_divisible_by", &build::assume_divisible_by)
      .def("full", &build::full)
      .def("arange", &build::arange)
      .def("astile", &build::astile)
      .def("reshape", &build::reshape)
      .def("broadcast_to", &build::broadcast_to)
      .def("expand_dims", &build::expand_dims)
      .def("permute", &build::permute)
      .def("transpose", &build::transpose)
      .def("cat", &build::cat)
      .def("extract", &build::extract)
      .def("insert", &build::insert)
      .def("pack_to_bytes", &build::pack_to_bytes)
      .def("unpack_from_bytes", &build::unpack_from_bytes)
      .def("reduce", &build::reduce, "code"_a, "x"_a, "axes"_a.none(), "keep_dims"_a, "options"_a)
      .def("scan", &build::scan)
      .def("arg_reduce", &build::arg_reduce, "code"_a, "x"_a, "axis"_a.none(), "keep_dims"_a,
           "propagate_nan"_a)
      .def("reduce_with", &build::reduce_with)
      .def("scan_with", &build::scan_with)
      .def("mma", &build::mma)
      .def("matmul", &build::matmul)
      .def("mma_scaled", &build::mma_scaled)
      .def("grid_query", &build::grid_query)
      .def("range_bounds", &build::range_bounds)
      .def("extent", &build::extent)
      .def("stride", &build::stride)
      .def("slice", &build::slice)
      .def("raw_memory", &build::raw_memory)
      .def("strided_view", &build::strided_view)
      .def("misalignment", &build::misalignment)
      .def("list_length", &build::list_length)
      .def("list_item", &build::list_item)
      .def("num_tiles", &build::num_tiles)
      .def("load", &build::load)
      .def("store", &build::store)
      .def("copy", &build::copy)
      .def("atomic_store", &build::atomic_store)
      .def("gather", &build::gather)
      .def("scatter", &build::scatter)
      .def("atomic", &build::atomic)
      .def("atomic_cas", &build::atomic_cas)
      .def("load_advanced", &build::load_advanced)
      .def("store_advanced", &build::store_advanced)
      .def("print", &build::print)
      .def("assert_that", &build::assert_that)
      .def("add_nullary", [](build::Builder& self, OpCode code) { self.add(code); })
      .def("n_pes", &build::n_pes, "team"_a.none())
      .def("my_pe", &build::my_pe, "team"_a.none())
      .def("peer", &build::peer, "array"_a, "pe"_a, "team"_a.none())
      .def("multicast", &build::multicast, "array"_a, "team"_a.none())
      .def("multimem", &build::multimem, "array"_a, "bytes"_a)
      .def("signal", &build::signal)
      .def("wait", &build::wait)
      .def("wait_any", &build::wait_any)
      .def("test", &build::test)
      .def("epoch", &build::epoch)
      .def("transfers", &build::transfers)
      .def("copy_array", &build::copy_array, "target"_a, "source"_a, "rows"_a.none())
      .def("arrive", &build::arrive, "team"_a.none())
      .def("await_arrivals", &build::await_arrivals, "team"_a.none())
      .def("all_reduce", &build::all_reduce, "how"_a, "tile"_a, "team"_a.none())
      .def("pe_broadcast", &build::pe_broadcast, "tile"_a, "root"_a, "team"_a.none())
      .def("all_gather", &build::all_gather, "tile"_a, "team"_a.none())
      .def("reduce_scatter", &build::reduce_scatter, "how"_a, "rows"_a, "team"_a.none())
      .def("all_to_all", &build::all_to_all, "rows"_a, "team"_a.none());
}
