#include "runtime/variant.h"

#include <cstdio>

#include "ir/text.h"
#include "ir/verify.h"
#include "passes/simplify.h"
#include "runtime/assembler.h"
#include "runtime/crash_dump.h"
#include "support/format.h"

namespace tilewire::runtime {
namespace {

std::atomic<std::uint32_t> next_id = 0;

void log(const std::string& text) { std::fputs((text + "\n").c_str(), stderr); }

bool is_failure_of_back_end(ErrorKind kind) {
  return kind == ErrorKind::internal || kind == ErrorKind::compiler_failed ||
         kind == ErrorKind::compiler_timeout;
}

void review(std::string_view pass, const ir::Kernel& kernel, const Settings& settings) {
  if (settings.log_passes) log(format("// after {}\n{}", pass, ir::to_text(kernel)));
  try {
    if (settings.verify_passes) ir::verify(kernel);
  } catch (const Error& error) {
    throw Error(error.kind(), format("after {}: {}", pass, error.what()), error.location());
  }
}

cuda::Program compile_for_gpu(const ir::Kernel& kernel, const cuda::Target& target,
                              const Settings& settings, const std::function<void()>& poll) {
  std::string last_source;
  std::vector<std::string> last_options;
  try {
    return cuda::compile(
        kernel, target,
        {[&](const std::string& source, const auto& options) {
           last_source = source;
           last_options = options;
           return assemble(source, options, settings, poll);
         },
         [&](const std::string& source, const auto& options) {
           return start_assembling(source, options, settings);
         }},
        "", [&](std::string_view pass, const ir::Kernel& after) { review(pass, after, settings); });
  } catch (const Error& error) {
    if (!is_failure_of_back_end(error.kind())) throw;
    std::string message = error.what();
    if (settings.crash_dump) {
      std::vector<std::pair<std::string, std::string>> files{
          {"error.txt", format("Tilewire {}\n{}\n", TILEWIRE_VERSION, message)},
          {"kernel.ir", ir::to_text(kernel)},
          {"kernel.cu", last_source},
          {"options.txt", join(last_options, "\n")}};
      for (const cuda::Header& header : cuda::device_headers()) {
        files.emplace_back(header.name, header.text);
      }
      message += "\n" + write_crash_dump(settings.temporary_folder, files);
    }
    throw Error(error.kind(), message, error.location() ? error.location() : kernel.location);
  }
}

}  // namespace

Variant::Variant(ir::Kernel source, const std::optional<cuda::Target>& target,
                 const Settings& settings, const std::function<void()>& poll)
    : kernel(std::move(source)), id(next_id++) {
  passes::simplify(kernel, target ? target->native_ops() : passes::NativeOps{});
  usage = passes::analyse_usage(kernel);
  // The CPU runs the tile IR as it is, so there both logs show the same.
  if (settings.log_ir || (settings.log_lowered_ir && !target)) log(ir::to_text(kernel));
  if (!target) {
    cpu_program.emplace(kernel);
    return;
  }
  gpu_program = std::make_shared<cuda::Program>(compile_for_gpu(kernel, *target, settings, poll));
  if (settings.log_lowered_ir) log(gpu_program->lowered_ir);
}

Variant::Variant(ir::Kernel source, std::shared_ptr<const cuda::Program> program)
    : kernel(std::move(source)), gpu_program(std::move(program)), id(next_id++) {
  passes::simplify(kernel);
  usage = passes::analyse_usage(kernel);
}

}  // namespace tilewire::runtime
