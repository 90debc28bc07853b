#include <numeric>

#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/emit/access.h"

// Accesses that may cross the network.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// Moves a tile through a `StagedTile`.
void stage(Emitter& out, const Op& access, const std::string& registers) {
  const Value* tile = passes::accessed_tile(access);
  const Shape& shape = tile->type.shape;
  const Type& array = access.operands[0]->type;
  const Layout layout = out.layout(tile);

  std::vector<std::size_t> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (const auto axis = out.alignment.contiguous_axis(access)) std::swap(axes[*axis], axes.back());
  LinearMap from_slot;
  Shape extents;
  for (const std::size_t axis : axes) {
    from_slot = axis_bits(shape, axis) + from_slot;
    extents.push_back(shape[axis]);
  }
  const LinearMap to_slot = inverse(from_slot);
  const int element_bytes = byte_width(array.dtype);
  const LinearMap vector = vector_registers(layout, from_slot, 16 / element_bytes);
  const LinearMap firsts = identity_map(static_cast<int>(layout.registers.size())) - vector;
  const std::string each = out.loop("i", 1 << firsts.size(), layout);
  const std::string number =
      either(applied(compose(to_slot, layout.threads), "thread"), "|",
             applied(compose(to_slot, compose(layout.registers, firsts)), "i"));

  Code& code = out.code;
  out.include_nvshmem("comm/network_tile.cuh");
  code.line("const {} window({}, {{{}}}, {{}});", window_type(out, access, shape),
            out.at(access.operands[0]), origin(out, access));
  code.line("const StagedTile<Group<{}, {}>, {}, {}> staged(network, {}, window, {{{}}});",
            out.role_threads(), out.barrier_id(), type_name(array.dtype), join(extents),
            out.at(access.operands[0]), join(axes));
  const char* each_part = "ROLLED for (u32 part = 0; part < staged.kParts; ++part)";
  if (access.code == OpCode::store) {
    code.open("{}", each_part);
    code.line("if ({}) {} staged.write(part, {}, pack<{}>({}, {}));", Emitter::owns(layout), each,
              number, join(vector), registers, applied(firsts, "i"));
    code.line("staged.put(part);");
    return code.close();
  }
  code.line("Bits<{}> vectors[{}] = {{}};", element_bytes << vector.size(), 1 << firsts.size());
  code.open("{}", each_part);
  code.line("staged.get(part, {});", padding(access));
  code.line("{} staged.read(part, {}, vectors[i]);", each, number);
  code.close();
  code.line("{} unpack<{}>({}, {}, vectors[i]);", each, join(vector), registers,
            applied(firsts, "i"));
}

}  // namespace

void open_link(Emitter& out) {
  out.include_nvshmem("comm/network.cuh");
  const std::string name = out.fresh("link");
  out.code.line("Link {}(network);", name);
  out.link = name + ".";
}

void close_link(Emitter& out) {
  out.code.line("{}complete();", out.link);
  out.link.clear();
}

void route_tile(Emitter& out, const Op& access, const std::string& registers,
                const std::function<void(const std::string& array)>& print_mapped) {
  out.code.open("if (const auto near = mapped({}); near.data != nullptr)",
                out.at(access.operands[0]));
  print_mapped("near");
  out.code.otherwise();
  stage(out, access, registers);
  out.code.close();
}

}  // namespace tilewire::cuda
