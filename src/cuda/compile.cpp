#include "cuda/compile.h"

#include <algorithm>
#include <cctype>

#include "cuda/analysis/effects.h"
#include "cuda/emit/emitter.h"
#include "cuda/launch/parameters.h"
#include "cuda/lower/tiles/fit_registers.h"
#include "cuda/plan_search.h"
#include "ir/text.h"
#include "passes/reroll.h"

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
  for (std::size_t at = log.find("(C75"); at != std::string::npos; at = log.find("(C75", at + 1)) {
    program.remarks.push_back(
        {kernel, "ptxas may have serialised WGMMA: " + log.substr(at, log.find('\n', at) - at)});
  }
}

Assembler::Options options_for(const Lowered& lowered, const Plan& plan,
                               const Interface& interface) {
  Assembler::Options options = compiler_options(plan.target, lowered.kernel.hints);
  if (interface.calls_nvshmem) {
    options.emplace_back(kLinkOption);
    if (contains(*lowered.kernel.body, ir::OpCode::print)) options.emplace_back(kPrintsOption);
  }
  return options;
}

Program build(const Lowered& lowered, const Plan& plan, const Assembler& assembler,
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
  program.binary =
      assembler.run(emitted.code.with_directives(), options_for(lowered, plan, *program.interface));
  read_report(program, lowered.kernel.location);
  return program;
}

Build build_with(const Assembler& assembler, const std::string& entry) {
  return {[&](const Lowered& lowered, const Plan& plan) {
            return build(lowered, plan, assembler, entry);
          },
          [&](const Lowered& lowered, const Plan& plan) {
            const Emitted emitted = emit(lowered.kernel, plan, lowered.schedule, entry);
            return assembler.start(emitted.code.with_directives(),
                                   options_for(lowered, plan, emitted.interface));
          }};
}

}  // namespace

Program compile(const ir::Kernel& kernel, const Target& target, const Assembler& assembler,
                const std::string& symbol, const PassObserver& observe) {
  if (target.sm < 80) {
    throw Error(ErrorKind::unsupported,
                format("Tilewire needs a GPU from sm_80 on, and this is sm_{}", target.sm),
                kernel.location);
  }
  const std::string entry = entry_of(kernel, symbol);
  Interface least;
  for (const auto& parameter : kernel.body->arguments) least.parameters.push_back(parameter->type);
  check_parameter_bytes(least, kernel.location);
  Remarks remarks;
  ir::Kernel fitted = ir::clone(kernel);
  passes::reroll_loops(*fitted.body);
  fit_registers(fitted, remarks);
  const Build build = build_with(assembler, entry);
  Program program = search_plans(fitted, target, observe, build);
  // So many bytes spill in every iteration, and the products cannot overlap the arithmetic either.
  constexpr int kCostlySpill = 256;
  if (Remarks further = remarks; program.consumers_spill && program.spilled_bytes >= kCostlySpill &&
                                 !is_left_out("retries") &&
                                 halve_nearly_too_large(fitted, further)) {
    Program halved = search_plans(fitted, target, observe, build);
    if (fits_registers(halved)) {
      program = std::move(halved);
      remarks = std::move(further);
    }
  }
  std::ranges::copy(remarks.all(), std::back_inserter(program.remarks));
  return program;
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
