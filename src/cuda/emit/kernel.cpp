#include <algorithm>
#include <span>

#include "cuda/analysis/collectives.h"
#include "cuda/analysis/effects.h"
#include "cuda/emit/emitter.h"
#include "cuda/launch/parameters.h"
#include "passes/usage.h"

// What surrounds the operations: parameters, the set-up that all threads share, and the roles.
namespace tilewire::cuda {
namespace {

using namespace ir;

int warps_of(const Op& role) { return (role.attrs.get<int>(Attr::threads) + kWarp - 1) / kWarp; }

class KernelWriter {
 public:
  KernelWriter(const Kernel& kernel, const Plan& plan, Schedule schedule)
      : out_(kernel, plan),
        usage_(passes::analyse_usage(kernel)),
        schedule_(schedule),
        roles_(roles_of(kernel)) {
    for (const auto& op : kernel.body->ops) {
      if (declares_channel(*op))
        (op->code == OpCode::channel ? channels_ : helpers_).push_back(op.get());
    }
    const bool in_world =
        usage_.needs_world != nullptr || contains(*kernel.body, OpCode::give_up) ||
        std::ranges::any_of(all_ops(*kernel.body), [](const Op* op) { return is_checked(*op); });
    out_.interface.n_pes = in_world ? plan.target.n_pes : 0;
    walk(*kernel.body, [&](const Op& op) {
      if (op.attrs.flag(Attr::transfers))
        out_.interface.fills_sms = contains(op.region(), OpCode::copy_array);
      if (op.code != OpCode::claim_slot) return;
      ++claims_;
      if (team_of(op) == nullptr) out_.interface.takes_everyone = true;
      if (!op.attrs.flag(Attr::shares_slot)) out_.interface.needs_slot_each = true;
    });
    if (usage_.needs_world != nullptr && plan.target.n_pes == 0) {
      throw Error(ErrorKind::comm, "this call needs PEs: use the kernel inside ct.comm.run",
                  usage_.needs_world->location);
    }
  }

  Emitted run(const std::string& entry) {
    for (const char* header : {"array.cuh", "blocks.cuh", "numeric.cuh"}) out_.include(header);
    out_.code.locate(out_.kernel.location);
    // Binding an array reads its epoch. Otherwise the set-up can overlap the previous kernel.
    if (counts_epochs()) run_prologue();
    for (std::size_t i = 0; i < out_.kernel.facts.size(); ++i) bind_parameter(i);
    set_up();
    if (!counts_epochs()) run_prologue();
    run_roles();
    out_.interface.orders_itself = orders_itself();
    // A CTA's loads may still be on their way to its peer.
    sync_cluster_peer();
    return {wrap(entry), std::move(out_.interface), threads()};
  }

 private:
  [[nodiscard]] bool counts_epochs() const {
    return std::ranges::any_of(usage_.parameters, &passes::ParameterUsage::counts_epoch);
  }

  void run_prologue() {
    for (const auto& op : out_.kernel.body->ops) {
      if (op->code == OpCode::await_previous_grid || op->code == OpCode::launch_next_grid)
        emit_control(out_, *op);
    }
  }

  [[nodiscard]] bool orders_itself() const {
    const auto waits_before = [](const Op& op) {
      return std::any_of(op.parent->ops.begin(), op.position, [](const auto& earlier) {
        return earlier->code == OpCode::await_previous_grid;
      });
    };
    if (waits_before(*roles_[0])) return true;
    return !counts_epochs() && out_.interface.map_switches == 0 &&
           !contains_if(*out_.kernel.body, [&](const Op& op) {
             return op.code == OpCode::claim_slot && !waits_before(op);
           });
  }

  [[nodiscard]] int threads() const {
    const Op& last = *roles_.back();
    // Only a whole warpgroup can give its registers back.
    const int unit = last.attrs.flag(Attr::registers) ? kWarpgroup : kWarp;
    const auto end = last.attrs.get<int>(Attr::first_thread) + last.attrs.get<int>(Attr::threads);
    return (end + unit - 1) / unit * unit;
  }

  [[nodiscard]] const Op& reader_of(const Op& channel) const {
    return **std::ranges::find(roles_, channel.attrs.get(Attr::to),
                               [](const Op* role) { return role->attrs.get(Attr::role); });
  }

  void bind_parameter(std::size_t i) {
    const Value* parameter = out_.kernel.body->argument(i);
    const Type& type = parameter->type;
    const std::string name = out_.fresh(parameter->name);
    out_.interface.parameters.push_back(type);
    out_.alias(parameter, name);
    if (type.is_tile()) return arguments_.push_back(format("{} {}", type_name(type), name));
    if (type.is_array()) return bind_array(i, type, name);
    if (!type.is_team()) return bind_list(i, type, name);
    out_.include("comm/symmetric.cuh");
    arguments_.push_back(format("const __grid_constant__ Team<{}> {}_team", type.members, name));
    out_.code.line("const {0} {1} = &{1}_team;", type_name(type), name);
  }

  void bind_list(std::size_t i, const Type& type, const std::string& name) {
    const passes::ParameterUsage& usage = usage_.parameters[i];
    if (usage.counts_epoch) {
      throw Error(ErrorKind::unsupported,
                  format("on a GPU, epoch() cannot take an item of the list {}; pass that array "
                         "as an argument of its own",
                         out_.kernel.body->argument(i)->name),
                  usage.needs_symmetric->location);
    }
    if (usage.needs_symmetric != nullptr) out_.interface.symmetric.push_back(i);
    arguments_.push_back(format("const i64* {0}_words, i32 {0}_length", name));
    out_.code.line("const {0} {1}{{{1}_words, {1}_length, {2}}};", type_name(type), name,
                   usage.needs_symmetric != nullptr ? out_.interface.n_pes + 1 : 0);
  }

  void bind_array(std::size_t i, const Type& type, const std::string& name) {
    std::string declaration = format("{}* {}_data", type_name(type.dtype), name);
    for (const char* field : {"extent", "stride"}) {
      for (int axis = 0; axis < type.rank; ++axis)
        declaration += format(", {} {}_{}{}", type_name(type.index_dtype), name, field, axis);
    }
    arguments_.push_back(declaration);
    std::vector<std::string> extents;
    std::vector<std::string> strides;
    for (int axis = 0; axis < type.rank; ++axis) {
      extents.push_back(format("{}_extent{}", name, axis));
      strides.push_back((out_.kernel.facts[i].unit_strides >> axis & 1U) != 0
                            ? "1"
                            : format("{}_stride{}", name, axis));
    }
    std::string symmetric;
    if (usage_.parameters[i].needs_symmetric != nullptr) {
      out_.interface.symmetric.push_back(i);
      symmetric = format(", {}_peers.copies.offsets, 0", name);
    }
    if (usage_.parameters[i].counts_epoch) {
      symmetric += format(
          ", static_cast<i32>(load<Order::relaxed, Scope::device>({}_peers.epoch) + 1)", name);
      epoch_stores_ += format("store({0}_peers.epoch, static_cast<u32>({0}.epoch)); ", name);
    }
    out_.code.line("const {0} {1}{{{1}_data, {{{2}}}, {{{3}}}{4}}};", type_name(type), name,
                   join(extents), join(strides), symmetric);
  }

  void set_up() {
    Code& code = out_.code;
    code.line("Blocks blocks(grid);");
    if (schedule_ == Schedule::direct) code.line("blocks.enter_own();");
    if (schedule_ == Schedule::dynamic_persistent)
      code.line("const auto finish_launch = [&] {{ {}}};", epoch_stores_);
    for (const Op* channel : channels_) {
      out_.include("pipeline/channel.cuh");
      out_.alias(channel->result(), out_.fresh("channel"));
      code.line("Channel<{}, {}> {}(shared_base() + {}, shared_base() + {});",
                channel->attrs.get(Attr::stages), channel->attrs.get(Attr::bytes),
                out_.at(channel->result()), channel->attrs.get(Attr::barriers),
                channel->attrs.get(Attr::offset));
    }
    for (const Op* helper : helpers_) emit_tma(out_, *helper);
    const bool has_mbarriers = !channels_.empty() || !helpers_.empty();
    if (!has_mbarriers && out_.interface.n_pes == 0) return;
    code.open("if (thread_index() == 0)");
    if (out_.interface.n_pes > 0) {
      out_.include("failure.cuh");
      code.line("set_failed(false);");
    }
    for (const Op* channel : channels_) {
      code.line("{}.initialise({}, {});", out_.at(channel->result()),
                channel->attrs.get(Attr::arrivals), warps_of(reader_of(*channel)));
    }
    for (const Op* helper : helpers_) code.line("{}.initialise();", out_.at(helper->result()));
    if (has_mbarriers && out_.plan.target.chip().tma) code.line("fence_async_shared();");
    code.close();
    code.line("sync_threads(0, {});", threads());
    sync_cluster_peer();
  }

  void sync_cluster_peer() {
    if (schedule_ == Schedule::clustered) out_.code.line("if (has_cluster_peer()) sync_cluster();");
  }

  void run_roles() {
    Code& code = out_.code;
    // A shuffle tells the compiler that a warp agrees, which lets it use the uniform registers.
    if (roles_.size() > 1 || contains(*out_.kernel.body, OpCode::wgmma)) {
      code.line("const u32 warp_start = shuffle_word(thread_index(), 0);");
    }
    if (roles_.size() == 1) return run_role(*roles_[0]);
    code.open("if (warp_start >= {})", out_.plan.threads);
    if (const auto registers = roles_[1]->attrs.get(Attr::registers))
      code.line("shrink_registers<{}>();", registers);
    for (const Op* role : std::span(roles_).subspan(1)) {
      const auto first = role->attrs.get(Attr::first_thread);
      const auto threads = role->attrs.get(Attr::threads);
      // With `else`, what a later role needs takes none of an earlier one's registers.
      const char* test = role == roles_[1] ? "if" : "else if";
      if (threads == 1 && out_.plan.target.chip().elect) {
        code.open("{} (warp_start == {} && elect_lane())", test, first);
      } else if (role->attrs.get<Role>(Attr::role) != Role::producer) {
        code.open("{} (warp_start == {})", test, first);
      } else {
        code.open("{} (thread_index() - {} < {})", test, first, threads);
      }
      run_role(*role);
      code.close();
    }
    code.otherwise();
    if (const auto registers = roles_[0]->attrs.get(Attr::registers))
      code.line("grow_registers<{}>();", registers);
    run_role(*roles_[0]);
    code.close();
  }

  void run_role(const Op& role) {
    Code& code = out_.code;
    out_.role = &role;
    out_.recomputes_addresses =
        schedule_ == Schedule::dynamic_persistent && contains(role.region(), OpCode::wgmma);
    if (roles_.size() > 1)
      code.line("// The {}", info(Attr::role).choices[role.attrs.get(Attr::role)]);
    code.line("const u32 thread = thread_index() % {};", out_.role_threads());
    if (contains(role.region(), OpCode::claim_slot)) {
      out_.include("collective.cuh");
      if (out_.plan.target.spans_network()) out_.include_nvshmem("comm/network_exchange.cuh");
      // A team's number is 0 for the world, or else counts the parameters that are teams.
      const auto teams = 1 + std::ranges::count_if(out_.interface.parameters, &Type::is_team);
      code.line("Collectives<Group<{}, {}>, {}, {}, {}> collectives;", out_.role_threads(),
                out_.barrier_id(), out_.fabric(), claims_ == 1 ? 1 : teams,
                splits_barriers(role.region()));
    }
    if (contains(role.region(), OpCode::ping_pong_wait)) code.line("ping_pong_start(thread);");
    if (out_.plan.target.observed) observe_start(out_, schedule_);
    out_.region(role.region());
    if (out_.plan.target.observed) observe_end(out_, schedule_);
    if (contains(role.region(), OpCode::tma_store)) code.line("if (thread == 0) await_stores();");
    if (copies_by_thread(role.region())) code.line("await_copies();");
    if (out_.plan.target.emulates_link) emulate_link_at_end(out_, role);
  }

  [[nodiscard]] std::string launch_bounds() const {
    // Moving registers between roles needs a bound of one, and an accumulator must not be squeezed
    // for the sake of a hint.
    if (roles_.size() > 1 || contains(*out_.kernel.body, OpCode::wgmma)) {
      return format("{}, {}", threads(), out_.plan.shares_sm(out_.kernel.hints, threads()) ? 2 : 1);
    }
    const int occupancy = std::min(out_.kernel.hints.occupancy, 1024 / threads());
    return occupancy > 0 ? format("{}, {}", threads(), occupancy) : std::to_string(threads());
  }

  [[nodiscard]] std::string declaration_of(Parameter parameter, std::size_t i) const {
    const auto constant = [](const std::string& rest) { return "const __grid_constant__ " + rest; };
    const int n_pes = out_.interface.n_pes;
    switch (parameter) {
      case Parameter::argument: return arguments_[i];
      case Parameter::grid: return constant("Grid grid");
      case Parameter::world: return constant("World world");
      case Parameter::peers:
        return constant(
            format("Symmetric<{}> {}_peers", n_pes, out_.at(out_.kernel.body->argument(i))));
      case Parameter::everyone: return constant(format("Team<{}> everyone", n_pes));
      case Parameter::network: return constant("Network network");
      case Parameter::emulated_link:
        return constant(format("EmulatedLink<{}> emulated_link", n_pes));
      case Parameter::observation: return constant("Observation observation");
      case Parameter::tensor_map: return constant(format("TensorMap map{}", i));
      case Parameter::map_slots: break;
    }
    return "TensorMap* map_slots";
  }

  Code wrap(const std::string& entry) {
    const Interface& interface = out_.interface;
    std::vector<std::string> parameters;
    for_each_parameter(interface, [&](Parameter parameter, std::size_t i) {
      parameters.push_back(declaration_of(parameter, i));
    });

    Code code;
    for (const std::string& header : out_.headers)
      code.line("#include \"tilewire/device/{}\"", header);
    code.line("#define UNROLL _Pragma(\"unroll\")");
    code.line("#define ROLLED _Pragma(\"unroll 1\")");
    code.line("using namespace tilewire::device;");
    code.line("extern \"C\" __global__ void __launch_bounds__({}) {}(", launch_bounds(), entry);
    for (std::size_t i = 0; i + 1 < parameters.size(); ++i) code.line("    {},", parameters[i]);
    code.open("    {})", parameters.back());
    for (std::size_t i = 0; i < interface.maps.size(); ++i) {
      if (!interface.maps[i].is_seed)
        code.line("if (thread_index() == 32) prefetch_map(&map{});", i);
    }
    code.append(out_.code);
    code.close();
    return code;
  }

  Emitter out_;
  passes::Usage usage_;
  Schedule schedule_;
  std::vector<Op*> roles_;
  std::vector<const Op*> channels_;
  std::vector<const Op*> helpers_;      // the peer and the copiers, which have mbarriers too
  std::vector<std::string> arguments_;  // their declarations
  std::string epoch_stores_;
  int claims_ = 0;
};

}  // namespace

Emitted emit(const Kernel& kernel, const Plan& plan, Schedule schedule, const std::string& entry) {
  return KernelWriter(kernel, plan, schedule).run(entry);
}

}  // namespace tilewire::cuda
