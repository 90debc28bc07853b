#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/emit/emitter.h"
#include "passes/copies.h"

// What an emulated link charges and awaits. It is printed beside the lowered operations, so that
// such a kernel has the plan of the plain one.
namespace tilewire::cuda {
namespace {

using namespace ir;

void call(Emitter& out, const std::string& member) {
  out.include("comm/emulated_link.cuh");
  out.interface.emulates_link = true;
  out.code.line("if (thread == 0) LinkEmulator(emulated_link).{};", member);
}

/// For a call that every thread of the role must wait for.
void hold(Emitter& out, const std::string& member) {
  call(out, member);
  if (out.role_threads() > 1) out.sync_role();
}

/// The bytes that `op` moves in the array that is its operand `at`, whoever owns that.
std::string bytes_of(const Emitter& out, const Op& op, std::size_t at) {
  const Value* array = op.operands[at];
  const auto indices = op.operands.begin() + static_cast<std::ptrdiff_t>(at) + 1;
  const auto rank = array->type.rank;
  const auto inside = [&](const Shape& shape, const std::string& origin) {
    return format("bytes_inside({}, {{{}}}{}{})", out.at(array), join(shape), rank > 0 ? ", " : "",
                  origin);
  };
  const auto of_tile = [&](const Value* tile) {
    return inside(tile->type.shape, out.list({indices, indices + rank}));
  };
  switch (op.code) {
    case OpCode::load:
    case OpCode::store: return of_tile(passes::accessed_tile(op));
    case OpCode::tma_load:
    case OpCode::tma_store:
    case OpCode::async_copy: return of_tile(indices[rank]);
    case OpCode::bulk_copy: return of_tile(op.operands[op.operands.size() - 2]);
    case OpCode::copy_array:
      if (const Value* rows = passes::rows_of(op))
        return format("{}.shape[0] * {}", out.at(rows), inside({1, INT32_MAX}, "0, 0"));
      return inside(Shape(rank, INT32_MAX), join(Shape(rank, 0)));
    // Of a gather, a scatter or an atomic, the masked elements count too.
    default: return std::to_string(indices[rank]->type.size() * byte_width(array->type.dtype));
  }
}

/// The same, if they cross the link, and as often as they do.
std::string crossing_bytes(const Emitter& out, const Op& op, std::size_t at = 0) {
  const std::string bytes = bytes_of(out, op, at);
  if (const Op* multicast = multicast_of(op.operands[at]))
    return format("{} * {}", members_of(*multicast, out.kernel) - 1, bytes);
  return format("{}.displacement != 0 ? {} : 0", out.at(op.operands[at]), bytes);
}

bool is_remote(const Emitter& out, const Op& op, std::size_t at = 0) {
  return touches_array(op) && out.origins.of(op.operands[at]).remote;
}

void fetch(Emitter& out, const Op& op, std::size_t at = 0) {
  hold(out, format("fetch({}, {})", out.at(op.operands[at]), crossing_bytes(out, op, at)));
}

/// What one member sends, at the least.
std::int64_t collective_bytes(const Op& op, int members) {
  if (op.results.empty()) return 4;
  const std::int64_t bytes = tile_bytes(op.operands[0]->type);
  if (op.code == OpCode::all_reduce) return 2 * bytes * (members - 1) / members;
  const bool has_rows = op.code == OpCode::reduce_scatter || op.code == OpCode::all_to_all;
  return (has_rows ? bytes / rows_for(members) : bytes) * (members - 1);
}

std::string flag_of(const Emitter& out, const Op& op) {
  const std::string index = op.code == OpCode::wait_any
                                ? out.at(op.result())
                                : out.list({op.operands.begin() + 1, op.operands.end() - 1});
  return format("{}.address({})", out.at(op.operands[0]), index);
}

}  // namespace

void emulate_link_before(Emitter& out, const Op& op) {
  if (op.has(kCollective) && op.code != OpCode::await_arrivals) {
    call(out, format("send({})", collective_bytes(op, members_of(op, out.kernel))));
    return hold(out, "drain()");
  }
  if (op.code == OpCode::quiet) return call(out, "drain()");
  if (op.code == OpCode::copy_array && is_remote(out, op, 1)) fetch(out, op, 1);
  if (!is_remote(out, op) || op.code == OpCode::bulk_copy) return;
  if (op.code == OpCode::signal) {
    return call(out, format("stamp<{}>({}, {})", multicast_of(op.operands[0]) != nullptr,
                            out.at(op.operands[0]), flag_of(out, op)));
  }
  if (op.has(kNeedsWorld)) return hold(out, format("fetch({}, 8)", out.at(op.operands[0])));
  if (!op.has(kWrites)) return fetch(out, op);
  if (op.attrs.flag(Attr::part)) return;
  call(out, format("send({})", crossing_bytes(out, op)));
  // A peer may be polling an integer that an atomic writes, with no wait that could linger.
  if (op.attrs.flag(Attr::order) && is_integer(op.operands[0]->type.dtype)) hold(out, "drain()");
}

void emulate_link_after(Emitter& out, const Op& op) {
  if (awaits_flag(op)) return call(out, format("await_arrival({})", flag_of(out, op)));
  if (op.code == OpCode::test) {
    out.include("comm/emulated_link.cuh");
    out.interface.emulates_link = true;
    out.code.line("if (thread == 0 && {0}) {0} = LinkEmulator(emulated_link).has_arrived({1});",
                  out.at(op.result()), flag_of(out, op));
  }
  if (op.code != OpCode::bulk_copy) return;
  // Where TMA has turned the tile down, the load and the store that follow are charged.
  const std::size_t source = 1 + op.operands[0]->type.rank;
  out.code.open("if ({})", out.at(op.result()));
  if (is_remote(out, op, source)) fetch(out, op, source);
  if (is_remote(out, op)) call(out, format("send({})", crossing_bytes(out, op)));
  out.code.close();
}

void emulate_link_at_end(Emitter& out, const Op& role) {
  if (contains_if(role.region(),
                  [&](const Op& op) { return op.has(kWrites) && is_remote(out, op); }))
    call(out, "drain()");
}

}  // namespace tilewire::cuda
