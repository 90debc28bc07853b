#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "runtime/channels/channel_maker.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tilewire::python {
namespace {

using runtime::ChannelMaker;
using runtime::Workspace;
using runtime::WorkspaceArray;
using Shape = ChannelMaker::Shape;
using Layouts = std::vector<std::pair<Shape, DType>>;
/// Takes a shape, a dtype, and whether the array must be zeroed.
using Allocate = std::function<Array(std::tuple<std::int64_t>, DType, bool)>;
using Fields = std::tuple<Array, std::int32_t, std::vector<Array>, std::vector<std::int32_t>>;

Workspace::Allocate from_python(const Allocate& allocate) {
  return [allocate](std::int64_t length, DType dtype, bool zeroed) {
    const Array made = allocate({length}, dtype, zeroed);
    return WorkspaceArray{made.data, {made.shape, dtype}, made.strides, made.device, made.owner};
  };
}

std::vector<runtime::ArrayLayout> from_python(const Layouts& layouts) {
  std::vector<runtime::ArrayLayout> all;
  for (const auto& [shape, dtype] : layouts) all.push_back({shape, dtype});
  return all;
}

Array to_python(const WorkspaceArray& x) {
  return {x.data, x.layout.dtype, x.device, false, x.layout.shape, x.strides, x.owner};
}

std::vector<Array> to_python(const std::vector<WorkspaceArray>& arrays) {
  std::vector<Array> all;
  all.reserve(arrays.size());
  for (const WorkspaceArray& array : arrays) all.push_back(to_python(array));
  return all;
}

Fields to_python(const runtime::ChannelFields& x) {
  return {to_python(x.state), x.signature, to_python(x.buffers), x.numbers};
}

}  // namespace
}  // namespace tilewire::python

void bind_channels(nb::module_& module) {
  using namespace tilewire;
  using namespace tilewire::python;

  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<>())
      .def_prop_ro("size", &Workspace::size)
      .def("state",
           [](Workspace& self, int members, std::int64_t flags, const Allocate& allocate) {
             return to_python(self.state(members, flags, from_python(allocate)));
           })
      .def("buffers", [](Workspace& self, const Layouts& layouts, const Allocate& allocate) {
        return to_python(self.buffers(from_python(layouts), from_python(allocate)));
      });

  nb::class_<ChannelMaker>(module, "ChannelMaker")
      .def(
          "__init__",
          [](ChannelMaker* self, const comm::Team& team, Workspace& workspace,
             const Allocate& allocate, std::int64_t tag) {
            new (self) ChannelMaker(team, workspace, from_python(allocate), tag);
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("gathered", [](const ChannelMaker& self,
                          const Array& shard) { return to_python(self.gathered(shard.view())); })
      .def("gathered_from_blocks",
           [](const ChannelMaker& self, const Shape& shape, DType dtype) {
             return to_python(self.gathered_from_blocks({shape, dtype}));
           })
      .def(
          "scattered_sum",
          [](const ChannelMaker& self, const Shape& shape, DType dtype, const Shape& tile,
             std::optional<std::int64_t> round_rows) {
            return to_python(self.scattered_sum({shape, dtype}, tile, round_rows));
          },
          "shape"_a, "dtype"_a, "tile"_a, "round_rows"_a.none())
      .def("queue",
           [](const ChannelMaker& self, const Layouts& arrays, std::int64_t slots,
              std::int64_t writers, std::int64_t readers, std::int64_t shift) {
             return to_python(self.queue(from_python(arrays), slots, writers, readers, shift));
           })
      .def("counters", [](const ChannelMaker& self, std::int64_t count) {
        return to_python(self.counters(count));
      });
}
