#include "builder_casters.h"
#include "ir/builder/channels.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tilewire::ir::build;

void bind_builder_channels(nb::module_& module, nb::class_<Builder>& builder) {
  nb::class_<ChannelEnd>(module, "ChannelEnd").def(nb::init<Operand, Operand, Operand>());
  nb::class_<Gathered>(module, "Gathered")
      .def(nb::init<ChannelEnd, Operand, std::optional<Operand>, Operand>(), "end"_a, "buffer"_a,
           "shard"_a.none(), "piece"_a);
  nb::class_<ScatteredSum>(module, "ScatteredSum")
      .def(nb::init<ChannelEnd, Operand, Operand, Operand, Operand>());
  nb::class_<Queue>(module, "Queue")
      .def(nb::init<ChannelEnd, Operands, Operand, Operand, Operand>());
  nb::class_<Counters>(module, "Counters").def(nb::init<ChannelEnd, Operand>());

  using nb::overload_cast;
  using tilewire::ir::Shape;
  builder.def("open", overload_cast<Builder&, const Gathered&>(&open_channel))
      .def("open", overload_cast<Builder&, const ScatteredSum&>(&open_channel))
      .def("open", overload_cast<Builder&, const Queue&>(&open_channel))
      .def("tile_order",
           overload_cast<Builder&, const Gathered&, const Operand&, const Shape&, const Operand&>(
               &tile_order))
      .def("tile_order", overload_cast<Builder&, const ScatteredSum&, const Operand&>(&tile_order))
      .def("open", overload_cast<Builder&, const Counters&>(&open_channel))
      .def("await_members", &await_members)
      .def("add_to_counter", &add_to_counter, "channel"_a, "index"_a, "member"_a.none(), "amount"_a)
      .def("await_counter", &await_counter)
      .def("load_gathered", &load_gathered)
      .def("store_gathered", &store_gathered)
      .def("add_to_sum", &add)
      .def("total", &total)
      .def("send", &tilewire::ir::build::send)
      .def("forward", &forward)
      .def("relay", &relay)
      .def("receive", &receive)
      .def("release", &release);
}
