// A kernel that is a C++ function.

#include <bit>
#include <map>
#include <mutex>

#include "api/channels.h"
#include "api/kernel_code.h"
#include "api/trace.h"
#include "runtime/aliasing.h"
#include "runtime/network_use.h"
#include "support/format.h"

namespace tilewire {
namespace {

using api::Parameter;
using api::Takes;
using Kind = ir::Type::Kind;

/// What the function is told of one argument.
struct Described {
  ir::Type type;
  ir::ArrayFacts facts;
  std::optional<Parameter> constant;
  /// Of a channel.
  std::vector<api::ChannelField> fields;
  std::vector<Described> described_fields;
};

Parameter constant_of(const Argument& given, Takes takes) {
  const auto* scalar = std::get_if<Argument::Scalar>(&given.value());
  const auto* dtype = std::get_if<DType>(&given.value());
  if (takes == Takes::dtype && dtype != nullptr) return *dtype;
  if (takes == Takes::real && scalar != nullptr)
    return Parameter(std::in_place_type<double>, scalar->real);
  if (takes == Takes::integer && scalar != nullptr && !is_float(scalar->dtype))
    return Parameter(std::in_place_type<std::int64_t>, scalar->integer);
  throw Error(ErrorKind::argument_type,
              format("it must be {}", takes == Takes::dtype  ? "a DType"
                                      : takes == Takes::real ? "a number"
                                                             : "an integer"));
}

Described bind_constant(runtime::Arguments& bound, const Argument& given, Takes takes) {
  const Parameter value = constant_of(given, takes);
  bound.add_to_key(-1);
  bound.add_to_key(takes == Takes::dtype  ? static_cast<std::int64_t>(std::get<DType>(value))
                   : takes == Takes::real ? std::bit_cast<std::int64_t>(std::get<double>(value))
                                          : std::get<std::int64_t>(value));
  return {.constant = value};
}

Described bind(runtime::Arguments& bound, const Argument& given, Takes takes);

Described bind_channel(runtime::Arguments& bound, const Argument& given, Takes kind) {
  const auto* channel = std::get_if<const Channel*>(&given.value());
  if (channel == nullptr || (*channel)->made().kind != kind) {
    throw Error(ErrorKind::argument_type,
                format("it must be a channel from Team::{}", api::maker_of(kind)));
  }
  Described described{.fields = api::fields_of((*channel)->made())};
  bound.add_to_key(-2);
  bound.add_to_key(std::ssize(described.fields));
  for (const api::ChannelField& field : described.fields)
    described.described_fields.push_back(bind(bound, field.value, field.takes));
  return described;
}

Described bind(runtime::Arguments& bound, const Argument& given, Takes takes) {
  if (takes >= Takes::integer) return bind_constant(bound, given, takes);
  if (takes >= Takes::gathered) return bind_channel(bound, given, takes);
  ir::Type type;
  type.kind = takes == Takes::scalar ? Kind::tile
              : takes == Takes::list ? Kind::list
              : takes == Takes::team ? Kind::team
                                     : Kind::array;
  if (takes == Takes::long_array) type.index_dtype = DType::int64;
  const runtime::ArraySignature signature = api::bind(bound, given, type.kind, type.index_dtype);
  if (type.is_team()) return {ir::Type::team(bound.values().back().team->size)};
  type.dtype = signature.dtype;
  type.rank = static_cast<int>(signature.example.shape.size());
  return {type, signature.facts};
}

class TracedKernel final : public api::KernelCode {
 public:
  TracedKernel(std::string name, std::vector<Takes> takes,
               std::function<void(std::span<const Parameter>)> body, KernelOptions options,
               Line line)
      : name_(std::move(name)),
        takes_(std::move(takes)),
        body_(std::move(body)),
        options_(std::move(options)),
        line_(line) {
    const auto refuse = [this](const char* reason) {
      throw Error(ErrorKind::argument_value, format("{}:{}: {}", line_.file, line_.number, reason));
    };
    const int warps = options_.num_worker_warps;
    if (warps < 0 || warps > 32 || (warps & (warps - 1)) != 0)
      refuse("num_worker_warps must be 1, 2, 4, 8, 16 or 32");
    if (options_.occupancy < 0 || options_.occupancy > 32) refuse("occupancy must be from 1 to 32");
    if (options_.names.size() > takes_.size()) refuse("there are more names than parameters");
    while (options_.names.size() < takes_.size())
      options_.names.push_back(format("argument_{}", options_.names.size()));
  }

  std::shared_ptr<const runtime::Variant> variant_for(
      std::span<const Argument> given, const Setting& setting,
      std::optional<runtime::Arguments>& bound) override {
    if (given.size() != takes_.size()) {
      throw Error(ErrorKind::argument_type,
                  format("{}() takes {} arguments, not {}", name_, takes_.size(), given.size()));
    }
    bound.emplace();
    std::vector<Described> described;
    described.reserve(given.size());
    for (std::size_t i = 0; i < given.size(); ++i) {
      try {
        described.push_back(bind(*bound, given[i], takes_[i]));
      } catch (const Error& error) {
        throw api::about_argument(error, options_.names[i], name_);
      }
    }
    bound->add_setting_to_key(setting.n_pes, setting.target);
    std::unique_lock lock(mutex_);
    Slot& slot = slots_[{bound->key().begin(), bound->key().end()}];
    lock.unlock();
    // Threads that want the same variant compile it once.
    const std::lock_guard compiling(slot.mutex);
    if (!slot.traced) {
      const auto no_timeouts = runtime::note_compile();
      slot.traced.emplace(trace(described, setting.n_pes));
    }
    const ir::Aliasing aliasing = slot.traced->find_aliasing(*bound);
    const std::optional<cuda::Target> target = slot.traced->network.narrow(setting.target, *bound);
    std::shared_ptr<const runtime::Variant>& variant =
        slot.variants[{aliasing, target && target->spans_network()}];
    if (!variant) {
      const auto no_timeouts = runtime::note_compile();
      variant = std::make_shared<runtime::Variant>(ir::with_aliasing(slot.traced->kernel, aliasing),
                                                   target, runtime::Settings::from_environment());
    }
    return variant;
  }

 private:
  struct Traced {
    explicit Traced(ir::Kernel code)
        : kernel(std::move(code)), find_aliasing(kernel), network(kernel) {}

    ir::Kernel kernel;
    runtime::AliasFinder find_aliasing;
    runtime::NetworkUse network;
  };

  struct Slot {
    std::mutex mutex;
    std::optional<Traced> traced;
    /// By how the arrays overlap, and whether the launch needs the network.
    std::map<std::pair<ir::Aliasing, bool>, std::shared_ptr<const runtime::Variant>> variants;
  };

  [[nodiscard]] Parameter add_parameter(const std::string& name, Takes takes,
                                        const Described& described) const {
    using api::Trace;
    if (described.constant) return *described.constant;
    if (!described.fields.empty()) {
      std::vector<Parameter> fields;
      for (const api::ChannelField& field : described.fields) {
        fields.push_back(add_parameter(format("{}.{}", name, field.name), field.takes,
                                       described.described_fields[fields.size()]));
      }
      return api::open_channel(takes, fields, line_);
    }
    const api::Operand operand =
        Trace::at(line_).add_parameter(described.type, name, described.facts);
    switch (takes) {
      case Takes::array: return Trace::wrap<Array>(operand);
      case Takes::long_array: return Trace::wrap<LongArray>(operand);
      case Takes::list: return Trace::wrap<ArrayList>(operand);
      case Takes::team: return Trace::wrap<KernelTeam>(operand);
      default: return Trace::wrap(operand);
    }
  }

  [[nodiscard]] ir::Kernel trace(const std::vector<Described>& described, int n_pes) const {
    using api::Trace;
    Trace trace(name_,
                {.occupancy = options_.occupancy,
                 .num_worker_warps = options_.num_worker_warps,
                 .cooperative = options_.cooperative},
                n_pes);
    try {
      std::vector<Parameter> parameters;
      parameters.reserve(described.size());
      for (std::size_t i = 0; i < described.size(); ++i)
        parameters.push_back(add_parameter(options_.names[i], takes_[i], described[i]));
      Trace::at(line_);
      body_(parameters);
      return Trace::at(line_).finish();
    } catch (const Error& error) {
      const Location& line = trace.builder.location();
      if (error.location() || !line) throw;
      throw Error(error.kind(), format("{}:{}: {}", line->file, line->line, error.what()), line);
    }
  }

  const std::string name_;
  const std::vector<Takes> takes_;
  const std::function<void(std::span<const Parameter>)> body_;
  KernelOptions options_;
  const Line line_;
  std::mutex mutex_;
  std::map<std::vector<std::int64_t>, Slot> slots_;
};

}  // namespace

void api::refuse_constant(std::size_t position, std::int64_t value) {
  throw Error(ErrorKind::argument_overflow,
              format("argument {} is {}, which its parameter's type cannot hold", position, value));
}

std::shared_ptr<api::KernelCode> Kernel::traced(std::string name, std::vector<Takes> takes,
                                                Body body, KernelOptions options, Line line) {
  return std::make_shared<TracedKernel>(std::move(name), std::move(takes), std::move(body),
                                        std::move(options), line);
}

}  // namespace tilewire
