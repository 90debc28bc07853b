#include "cuda/compile.h"

#include <algorithm>
#include <cctype>

#include "cuda/emit/emitter.h"
#include "cuda/lower/effects.h"
#include "cuda/lower/lower.h"
#include "cuda/parameters.h"
#include "ir/text.h"

namespace tilewire::cuda {
namespace {

std::string entry_of(const ir::Kernel& kernel, const std::string& symbol) {
  // A bare name could be a keyword, or one of the device library's.
  if (symbol.empty()) return identifier(kernel.name, "tile") + "_kernel";
  if (identifier(symbol, symbol[0] == '_' ? "" : "_") == symbol) return symbol;
  throw Error(ErrorKind::argument_value,
              format("the symbol {} is not a C identifier", c_string(symbol)));
}

/// The largest number that stands right before `label` in ptxas's report.
int reported(const std::string& log, const std::string& label) {
  int largest = 0;
  for (std::size_t end = log.find(label); end != std::string::npos;
       end = log.find(label, end + 1)) {
    std::size_t begin = end;
    while (begin > 0 && std::isdigit(static_cast<unsigned char>(log[begin - 1])) != 0) --begin;
    if (begin != end) largest = std::max(largest, std::stoi(log.substr(begin, end - begin)));
  }
  return largest;
}

/// ptxas only mentions in passing what costs a kernel most of its speed.
void read_report(Program& program, const Location& kernel) {
  const std::string& log = program.binary.log;
  program.registers = reported(log, " registers");
  program.spilled_bytes = reported(log, " bytes spill stores");
  if (program.spilled_bytes > 0) {
    program.remarks.push_back(
        {kernel, format("{} bytes a thread spill from registers; smaller tiles would fit",
                        program.spilled_bytes)});
  }
  for (std::size_t at = log.find("(C75"); at != std::string::npos; at = log.find("(C75", at + 1)) {
    program.remarks.push_back(
        {kernel, "ptxas may have serialised WGMMA: " + log.substr(at, log.find('\n', at) - at)});
  }
}

Program build(const Lowered& lowered, const Plan& plan, const Assembler& assemble,
              const std::string& entry) {
  Program program;
  program.entry = entry;
  Emitted emitted = emit(lowered.kernel, plan, lowered.schedule, program.entry);
  check_parameter_bytes(emitted.interface, lowered.kernel.location);
  program.lowered_ir = ir::to_text(lowered.kernel);
  program.source = emitted.code.annotated();
  program.remarks = lowered.remarks.all();
  program.threads = emitted.threads;
  program.shared_bytes = lowered.shared_bytes;
  program.schedule = lowered.schedule;
  program.interface = std::make_shared<Interface>(std::move(emitted.interface));
  std::vector<std::string> options = compiler_options(plan.target, lowered.kernel.hints);
  if (program.interface->calls_nvshmem) {
    options.emplace_back(kLinkOption);
    if (contains(*lowered.kernel.body, ir::OpCode::print)) options.emplace_back(kPrintsOption);
  }
  program.binary = assemble(emitted.code.with_directives(), options);
  read_report(program, lowered.kernel.location);
  return program;
}

/// What ptxas had to give up: whether it serialised the products, then the bytes that it spilled.
std::pair<bool, int> losses(const Program& program) {
  const std::string& log = program.binary.log;
  // C7510 comes from a call, such as a print's, which every plan has.
  const bool serialised =
      log.find("serialized") != std::string::npos && log.find("(C7510") == std::string::npos;
  return {serialised, program.spilled_bytes};
}

/// What `leaner` gives up; empty if nothing.
std::string cost_of(const Plan& leaner, const Plan& plan) {
  if (leaner.threads != plan.threads) return format("a block has {} threads", leaner.threads);
  if (leaner.loads_in_place) return "some loads move less than 16 bytes a thread";
  return leaner.rotate == plan.rotate ? "" : "products do not overlap the arithmetic between them";
}

/// A kernel that only streams through memory is as fast as the loads that it has in flight, and
/// ptxas spends registers on it that would make room for more thread blocks.
Program with_more_resident(const Program& program, const Lowered& lowered, const Plan& plan,
                           const Assembler& assemble) {
  constexpr int kRegisters = 80;
  constexpr int kResidentThreads = 768;  // that an SM has so many registers for
  constexpr int kHopeless = 128;
  const bool streams = lowered.schedule == ir::Schedule::direct &&
                       std::ranges::none_of(all_ops(*lowered.kernel.body),
                                            [](const ir::Op* op) { return is_product(*op); });
  if (!streams || lowered.kernel.hints.occupancy != 0 || kResidentThreads % plan.threads != 0 ||
      program.registers <= kRegisters || program.registers > kHopeless) {
    return program;
  }
  Lowered bounded{ir::clone(lowered.kernel), lowered.schedule, lowered.shared_bytes,
                  lowered.remarks};
  bounded.kernel.hints.occupancy = kResidentThreads / plan.threads;
  const Program next = build(bounded, plan, assemble, program.entry);
  return next.spilled_bytes == 0 ? next : program;
}

/// Only ptxas knows whether the registers suffice, so leaner plans are tried until it is content.
Program build_best(const ir::Kernel& kernel, const Lowered& first, const Plan& plan,
                   const Assembler& assemble, const std::string& entry,
                   const PassObserver& observe) {
  // Each attempt at a kernel this long takes many seconds.
  constexpr std::size_t kLongestPtx = 1 << 20;
  constexpr int kHarmlessSpill = 32;  // bytes, which cost less than a loop's rotation gains
  Program best = build(first, plan, assemble, entry);
  if (best.binary.ptx.size() > kLongestPtx) return best;
  if (best.interface->calls_nvshmem && plan.target.network == Network::called) return best;
  if (losses(best) == std::pair{false, 0}) return with_more_resident(best, first, plan, assemble);
  for (const Plan& leaner : leaner_plans(kernel, plan)) {
    if (losses(best) == std::pair{false, 0}) break;
    if (leaner.rotate != plan.rotate && losses(best) <= std::pair{false, kHarmlessSpill}) continue;
    const Lowered lowered = lower(kernel, leaner, observe);
    if (lowered.shared_bytes > plan.target.max_shared_bytes() ||
        ir::to_text(lowered.kernel) == best.lowered_ir) {
      continue;
    }
    Program next = build(lowered, leaner, assemble, entry);
    if (losses(next) >= losses(best)) continue;
    best = std::move(next);
    if (const std::string cost = cost_of(leaner, plan); !cost.empty()) {
      best.remarks.push_back({kernel.location, "registers ran short, so " + cost});
    }
  }
  return best;
}

}  // namespace

Program compile(const ir::Kernel& kernel, const Target& target, const Assembler& assemble,
                const std::string& symbol, const PassObserver& observe) {
  if (target.sm < 80) {
    throw Error(ErrorKind::unsupported,
                format("Tilewire needs a GPU from sm_80 on, and this is sm_{}", target.sm),
                kernel.location);
  }
  Interface least;
  for (const auto& parameter : kernel.body->arguments) least.parameters.push_back(parameter->type);
  check_parameter_bytes(least, kernel.location);
  int needed = 0;
  for (const Plan& plan : plans_for(kernel, target)) {
    const Lowered lowered = lower(kernel, plan, observe);
    needed = lowered.shared_bytes;
    if (needed > target.max_shared_bytes()) continue;
    Program program =
        build_best(kernel, lowered, plan, assemble, entry_of(kernel, symbol), observe);
    if (!plan.overlap) {
      program.remarks.push_back(
          {kernel.location,
           format("shared memory ran short, so {}; smaller tiles would fit",
                  plan.stage_loads ? "products and stores do not overlap other work"
                                   : "no load is pipelined")});
    }
    return program;
  }
  throw Error(ErrorKind::unsupported,
              format("the kernel needs {} bytes of shared memory, and {} has {}: use smaller tiles",
                     needed, target.architecture(), target.max_shared_bytes()),
              kernel.location);
}

std::vector<std::string> compiler_options(const Target& target, const ir::Hints& hints) {
  // Products are fused in the IR, so that the CPU rounds alike.
  std::vector<std::string> options{"--gpu-architecture=" + target.architecture(),
                                   "--std=c++20",
                                   "-default-device",
                                   "--fmad=false",
                                   "--generate-line-info",
                                   "--disable-warnings",
                                   "--ptxas-options=-v"};
  if (hints.opt_level < 3)
    options.push_back(format("--ptxas-options=-O{}", std::max(hints.opt_level, 1)));
  return options;
}

}  // namespace tilewire::cuda
