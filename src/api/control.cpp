// Branches and loops, and how assignments inside them become the IR's results and carried values.

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "api/trace.h"
#include "ir/builder/fail.h"
#include "passes/flow.h"
#include "tilewire/language.h"

namespace tilewire {
namespace {

namespace build = ir::build;
using api::Operand;
using api::Trace;
using ir::OpCode;
using Assignments = std::vector<Trace::Scope::Assignment>;
using Results = std::vector<std::optional<Operand>>;

/// Runs `body`, and returns the outer variables that it assigned, with the values that they had.
Assignments assigned_by(const std::function<void()>& body) {
  Trace::Scope scope;
  if (body) body();
  if (std::ranges::count(scope.assignments, nullptr, &Trace::Scope::Assignment::variable) > 0) {
    build::fail_type("A branch or loop assigns to an outer variable and then destroys it");
  }
  return std::move(scope.assignments);
}

void assign(Variable& variable, const std::optional<Operand>& operand) {
  variable = operand ? Trace::wrap(*operand) : Tile();
}

/// `value`, as a variable that also holds values `like` this takes it.
Operand conform(build::Builder& builder, Operand value, const Operand& like) {
  if (value.loose && like.type.is_scalar()) {
    value = build::convert_exactly(builder, value, build::promote(value, like));
  }
  if (!like.loose && !build::same_type(value, like)) {
    build::fail_type("A variable holds a {} on one path and a {} on another", describe(like),
                     describe(value));
  }
  return value;
}

/// Without the initial values that inner loops leave behind when they are discarded.
std::vector<ir::Op*> ops_of(const ir::Op& loop) {
  const passes::Uses uses = passes::find_uses(loop.region());
  std::vector<ir::Op*> ops = ir::all_ops(loop.region());
  std::erase_if(ops, [&](const ir::Op* op) {
    return op->has(ir::kPure) && op->operands.empty() && !uses.contains(op->result());
  });
  return ops;
}

bool are_alike(const ir::Op& a, const ir::Op& b) {
  std::unordered_map<const ir::Value*, const ir::Value*> twins;
  const auto pair_up = [&](const auto& x, const auto& y) {
    twins[x.get()] = y.get();
    return x->type == y->type;
  };
  const auto pair_arguments = [&](const auto& x, const auto& y) {
    return std::ranges::equal(x->arguments, y->arguments, pair_up);
  };
  const auto are_twins = [&](const ir::Value* x, const ir::Value* y) {
    return x == y || twins[x] == y;
  };
  return std::ranges::equal(a.regions, b.regions, pair_arguments) &&
         std::ranges::equal(ops_of(a), ops_of(b), [&](const ir::Op* x, const ir::Op* y) {
           return x->code == y->code && x->attrs == y->attrs &&
                  std::ranges::equal(x->operands, y->operands, are_twins) &&
                  std::ranges::equal(x->results, y->results, pair_up) &&
                  std::ranges::equal(x->regions, y->regions, pair_arguments);
         });
}

/// Builds a loop anew until it carries every outer variable that its body assigns.
class Loop {
 public:
  using Begin = std::function<ir::Op&()>;
  using Body = std::function<void(ir::Op&)>;

  explicit Loop(Line line) : builder(Trace::at(line)), line_(line) {}

  void build(const Begin& begin, const Body& body) {
    Run run = checked_run(begin, body);
    for (; carries_more(run.assignments); run = checked_run(begin, body))
      builder.discard(*run.loop);
    for (const auto& assignment : run.assignments) assign(*assignment.variable, std::nullopt);
    for (Carried& carried : carried_)
      assign(*carried.variable, builder.add_result(*run.loop, carried.initial));
  }

  /// What the carried variables hold now.
  Results values() {
    Trace::at(line_);
    Results values;
    for (const Carried& carried : carried_) {
      values.emplace_back(conform(builder, api::operand_of(*carried.variable), carried.initial));
    }
    return values;
  }

  build::Builder& builder;

 private:
  struct Carried {
    Variable* variable;
    Operand initial;
  };

  struct Run {
    ir::Op* loop;
    Assignments assignments;
  };

  Run run_body(const Begin& begin, const Body& body) {
    Trace::at(line_);
    ir::Op& loop = begin();
    builder.move_to(loop.region());
    Assignments assignments = assigned_by([&] {
      for (Carried& carried : carried_)
        assign(*carried.variable, builder.carry(loop, carried.initial));
      body(loop);
      builder.terminate(loop.region(), OpCode::continue_, values());
    });
    builder.move_to(*loop.parent);
    return {&loop, std::move(assignments)};
  }

  /// Runs the body twice: one that counts in a C++ `int` would have one value of it throughout.
  Run checked_run(const Begin& begin, const Body& body) {
    if (!Trace::checks_loops()) return run_body(begin, body);
    // Inner loops are checked in only one of the two, or the runs would multiply with the depth.
    Trace::checks_loops() = false;
    const Run first = run_body(begin, body);
    Trace::checks_loops() = true;
    for (const auto& [variable, before] : first.assignments) Trace::restore(*variable, before);
    Run second = run_body(begin, body);
    if (!are_alike(*first.loop, *second.loop)) {
      build::fail_type(
          "This loop's body does something else each time that it runs, so it changes a C++ "
          "variable; only a Tile can change from one iteration to the next");
    }
    builder.discard(*first.loop);
    return second;
  }

  /// Also gives the variables the values back that they had before the loop.
  bool carries_more(const Assignments& assignments) {
    const std::size_t count = carried_.size();
    for (const auto& [variable, before] : assignments) {
      const Trace::Held after = Trace::held_by(*variable);
      Trace::restore(*variable, before);
      if (!before || std::ranges::count(carried_, variable, &Carried::variable) > 0) continue;
      // A literal takes the dtype that the body makes of it.
      const bool adapts = before->loose && after && after->type.is_scalar();
      carried_.push_back({variable, adapts ? conform(builder, *before, *after) : *before});
      carried_.back().initial.loose = false;
    }
    return carried_.size() > count;
  }

  Line line_;
  std::vector<Carried> carried_;
};

}  // namespace

void branch(const TileLike& condition, const std::function<void()>& then,
            const std::function<void()>& otherwise) {
  build::Builder& builder = Trace::at(condition.line);
  const Operand truth = build::truth(builder, api::operand_of(condition));
  if (const auto known = truth.integer()) {
    if (const auto& taken = *known != 0 ? then : otherwise) taken();
    return;
  }
  struct Merge {
    Variable* variable;
    std::array<Trace::Held, 2> sides;
  };
  std::vector<Merge> merges;
  ir::Op& op = builder.begin_if(truth);
  for (const int side : {0, 1}) {
    builder.move_to(op.region(side));
    for (const auto& [variable, before] : assigned_by(side == 0 ? then : otherwise)) {
      auto merge = std::ranges::find(merges, variable, &Merge::variable);
      if (merge == merges.end()) merge = merges.insert(merge, {variable, {before, before}});
      merge->sides[side] = Trace::held_by(*variable);
      Trace::restore(*variable, before);
    }
  }
  Trace::at(condition.line).move_to(*op.parent);
  std::array<Results, 2> yields;
  for (const auto& [variable, sides] : merges) {
    if (!sides[0] || !sides[1]) {
      assign(*variable, std::nullopt);
      continue;
    }
    const bool first_adapts = sides[0]->loose;
    const Operand first = first_adapts ? conform(builder, *sides[0], *sides[1]) : *sides[0];
    yields[0].emplace_back(first);
    yields[1].emplace_back(conform(builder, *sides[1], first));
    assign(*variable, builder.add_result(op, first));
  }
  for (const int side : {0, 1}) builder.terminate(op.region(side), OpCode::yield, yields[side]);
}

void for_range(const TileLike& stop, const std::function<void(Tile)>& body) {
  for_range({0, stop.line}, stop, 1, body);
}

void for_range(const TileLike& start, const TileLike& stop, const TileLike& step,
               const std::function<void(Tile)>& body) {
  Loop loop(start.line);
  build::Builder& builder = loop.builder;
  const api::Operands bounds = build::range_bounds(builder, api::operand_of(start),
                                                   api::operand_of(stop), api::operand_of(step));
  loop.build([&]() -> ir::Op& { return builder.begin_for(bounds[0], bounds[1], bounds[2]); },
             [&](ir::Op& op) { body(Trace::wrap(builder.operand_for(op.region().argument(0)))); });
}

void while_loop(const std::function<Tile()>& condition, const std::function<void()>& body,
                Line line) {
  Loop loop(line);
  build::Builder& builder = loop.builder;
  loop.build([&]() -> ir::Op& { return builder.begin_loop(); },
             [&](ir::Op& /*op*/) {
               ir::Op& test = builder.begin_if(api::operand_of(condition()));
               builder.terminate(test.region(0), OpCode::yield, {});
               builder.terminate(test.region(1), OpCode::break_, loop.values());
               if (body) body();
             });
}

}  // namespace tilewire
