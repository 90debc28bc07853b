#include "ir/gpu_signatures.h"

#include <algorithm>

namespace tilewire::ir {
namespace {

bool is_shared(const Type& type) { return type.kind == Type::Kind::shared; }
bool holds_elements(const Type& type) { return type.is_tile() || is_shared(type); }
std::int64_t bytes_of(const Type& type) { return type.size() * byte_width(type.dtype); }

}  // namespace

// ---- Registers and shared memory

void GpuRules::relayout() { signature({tile(0)}, {tile(0)}); }

void GpuRules::shared_alloc() {
  expect(is_shared(result()), "shared memory as its result");
  const std::int64_t bytes = op_.attrs.get(Attr::bytes);
  expect(bytes > 0 && bytes_of(result()) % bytes == 0, "bytes that divide those of its tile");
  signature({}, out_);
}

void GpuRules::shared_view() {
  expect(is_shared(result()) && bytes_of(result()) == bytes_of(shared(0)), "as many bytes");
  signature({shared(0)}, out_);
}

void GpuRules::shared_store() {
  expect_same_elements(shared(0), tile(1));
  expect_part_in(*op_.operands[0]);
  signature({shared(0), tile(1)}, {});
}

void GpuRules::shared_load() {
  expect_same_elements(shared(0), result_tile());
  expect_part_in(*op_.operands[0]);
  signature(append({shared(0)}, op_.attrs.flag(Attr::part) ? 1 : 0, result()), out_);
}

// ---- Products

void GpuRules::unit_product() {
  const Type acc = tile(2);
  expect(holds_elements(in_[0]) && holds_elements(in_[1]), "factors in registers or shared memory");
  expect(in_[0].shape.size() >= 2 && in_[1].shape.size() >= 2, "matrices");
  std::int64_t& left = in_[0].shape.back();
  std::int64_t& right = in_[1].shape[in_[1].shape.size() - 2];
  const std::int64_t part = op_.attrs.get(Attr::part);
  expect(part >= 0 && part * std::min(left, right) < std::max(left, right), "a part along K");
  left = right = std::min(left, right);
  product({in_[0], in_[1], acc});
}

void GpuRules::wgmma_wait() {
  expect(std::ranges::all_of(in_, holds_elements), "accumulators and factors");
  Types accumulators;
  for (std::size_t i = 0; i < out_.size(); ++i) accumulators.push_back(tile(i));
  signature(in_, accumulators);
}

// ---- Channels

void GpuRules::channel() {
  const auto from = op_.attrs.get<Role>(Attr::from);
  const auto to = op_.attrs.get<Role>(Attr::to);
  expect(from != Role::any && to != Role::any && from != to, "two roles as its ends");
  mbarriers();
}

void GpuRules::mbarriers() {
  expect(op_.attrs.get(Attr::bytes) > 0, "some bytes");
  signature({}, {Type::channel()});
}

void GpuRules::channel_stage() {
  signature({at_its_end()}, out_);
  expect(std::ranges::all_of(out_, is_shared), "buffers as its results");
  std::int64_t bytes = 0;
  for (const Type& buffer : out_) bytes += bytes_of(buffer);
  if (op_.attrs.flag(Attr::bytes)) bytes = op_.attrs.get(Attr::bytes);
  expect(bytes <= op_.operands[0]->op->attrs.get(Attr::bytes), "buffers that fit a stage");
}

void GpuRules::channel_step() { signature({at_its_end()}, {}); }

void GpuRules::tma_load() {
  Types operands = with_buffer(element());
  operands.push_back(made_by(operands.size(), OpCode::channel));
  operands = with_optional(operands, OpCode::map_switch);
  if (op_.attrs.flag(Attr::load_bit))
    operands.push_back(made_by(operands.size(), OpCode::common_loads));
  signature(operands, {});
}

void GpuRules::async_copy() {
  const Types operands = with_buffer(element());
  signature(append(operands, 1, made_by(operands.size(), OpCode::channel)), {});
}

void GpuRules::async_gather() {
  Types operands = indexed();
  axis(array().rank);
  expect_same_elements(shared(operands.size()), operands.back().with_dtype(array().dtype));
  operands.push_back(shared(operands.size()));
  signature(append(operands, 1, made_by(operands.size(), OpCode::channel)), {});
}

void GpuRules::send() {
  Types operands{at_its_end()};
  if (in_.size() > 1) operands.push_back(tile(1));
  signature(operands, {});
}

void GpuRules::receive() {
  Types results;
  if (!out_.empty()) results.push_back(result_tile());
  signature({at_its_end()}, results);
}

// ---- Clusters of two

void GpuRules::sync_cluster_peer() { signature({made_by(0, OpCode::cluster_peer), kInt}, {}); }

void GpuRules::common_loads() {
  const Types channels{made_by(0, OpCode::cluster_peer), made_by(1, OpCode::channel)};
  signature(append(channels, in_.size() - 2, kInt), {Type::scalar(DType::uint32)});
}

void GpuRules::await_cluster_peer() {
  signature({made_by(0, OpCode::cluster_peer), made_by(1, OpCode::common_loads)}, {});
}

// ---- TMA stores and copies

void GpuRules::tma_store() {
  signature(with_optional(with_buffer(element()), OpCode::map_switch), {});
  expect_part_in(*op_.operands[element().size()]);
}

void GpuRules::store_wait() {
  expect(in_.empty() || (in_.size() == 1 && (is_shared(in_[0]) || in_[0].is_array())),
         "a buffer, an array or nothing");
  signature(in_, {});
}

void GpuRules::map_switch() { signature({shared(0)}, {shared(0)}); }

void GpuRules::bulk_copy() {
  Types operands = element();
  const Types source = element(operands.size());
  expect(source[0].dtype == array().dtype && source[0].rank == array().rank, "like arrays");
  operands.insert(operands.end(), source.begin(), source.end());
  operands = with_buffer(operands);
  operands.push_back(made_by(operands.size(), OpCode::copier));
  signature(operands, {Type::scalar(DType::bool_)});
}

void GpuRules::copy_array() {
  expect(array().rank > 0, "arrays with an axis");
  Types operands{array(), array()};
  if (in_.size() > 2 && in_[2].is_array()) {
    expect(array().rank == 2, "matrices");
    operands.push_back(Type::array(DType::int32, 1, in_[2].index_dtype));
  }
  signature(with_optional(operands, OpCode::dma), {});
}

// ---- Roles and blocks

void GpuRules::role() {
  expect(op_.attrs.get<Role>(Attr::role) != Role::any, "a role");
  expect(op_.parent->parent == nullptr, "to be in the kernel's own region");
  signature({}, {}, 1);
  region(0, {}, OpCode::yield);
}

void GpuRules::next_block() { signature({}, {kInt}); }
void GpuRules::next_transfer() { signature({kInt}, {kInt}); }
void GpuRules::enter_block() { signature({kInt}, {}); }
void GpuRules::clock() { signature({}, {Type::scalar(DType::uint64)}); }
void GpuRules::give_up() { signature({made_by(0, OpCode::clock)}, {Type::scalar(DType::bool_)}); }
void GpuRules::observe() { signature({made_by(0, OpCode::clock), tile(1)}, {}); }

const Type& GpuRules::made_by(std::size_t i, OpCode maker) const {
  expect(i < in_.size() && op_.operands[i]->op != nullptr && op_.operands[i]->op->code == maker,
         std::string("the result of a `").append(info(maker).name) + "`");
  return in_[i];
}

const Type& GpuRules::at_its_end() const {
  const Type& channel = made_by(0, OpCode::channel);
  const Op* role = &op_;
  while (role != nullptr && role->code != OpCode::role) role = role->parent->parent;
  const bool fills = op_.code == OpCode::producer_acquire || op_.code == OpCode::producer_commit ||
                     op_.code == OpCode::send;
  expect(role == nullptr || role->attrs.get(Attr::role) ==
                                op_.operands[0]->op->attrs.get(fills ? Attr::from : Attr::to),
         "to be in the role at that end of its channel");
  return channel;
}

GpuRules::Types GpuRules::with_buffer(const Types& operands) const {
  const Type& buffer = shared(operands.size());
  axis(array().rank);
  // TMA rounds float32 to tfloat32 on the way.
  const bool rounds = op_.code == OpCode::tma_load && array().dtype == DType::float32 &&
                      buffer.dtype == DType::tfloat32;
  return append(operands, 1, window(buffer).with_dtype(rounds ? buffer.dtype : array().dtype));
}

GpuRules::Types GpuRules::with_optional(const Types& operands, OpCode maker) const {
  const std::size_t next = operands.size();
  const Op* source = next < in_.size() ? op_.operands[next]->op : nullptr;
  return source != nullptr && source->code == maker ? append(operands, 1, in_[next]) : operands;
}

void GpuRules::expect_same_elements(const Type& a, const Type& b) const {
  expect(a.dtype == b.dtype && a.size() == b.size(), "a buffer of its tile's dtype and size");
}

void GpuRules::expect_part_in(const Value& buffer) const {
  const bool has_parts = buffer.op != nullptr && buffer.op->attrs.flag(Attr::bytes);
  const std::int64_t parts =
      has_parts ? bytes_of(buffer.type) / buffer.op->attrs.get(Attr::bytes) : 1;
  const std::int64_t part = op_.attrs.get(Attr::part);
  expect(part >= 0 && part < parts, "a part that its buffer has");
}

}  // namespace tilewire::ir
