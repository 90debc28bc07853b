#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "passes/simplify.h"
#include "runtime/assembler.h"
#include "runtime/kernel_file.h"
#include "signals.h"
#include "support/format.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tilewire::python {
namespace {

using NamedKernel = std::pair<std::string, const ir::Kernel*>;

/// `debug_info` is "line", as for every launch, "full" or "none".
std::vector<std::string> with_debug_info(std::vector<std::string> options,
                                         const std::string& debug_info) {
  if (debug_info != "line") std::erase(options, "--generate-line-info");
  if (debug_info == "full") {
    // ptxas refuses to optimise debuggable code.
    std::erase_if(options,
                  [](const auto& option) { return option.starts_with("--ptxas-options=-O"); });
    options.emplace_back("--device-debug");
  }
  return options;
}

/// One cubin that holds every kernel under its symbol, and each kernel's own program.
std::pair<nb::bytes, std::vector<cuda::Program>> compile_module(
    const std::vector<NamedKernel>& kernels, cuda::Target target,
    std::optional<double> timeout_seconds, const std::string& debug_info) {
  target.switches_maps = target.launches_clusters = false;  // the user launches these
  runtime::Settings settings = runtime::Settings::from_environment();
  if (timeout_seconds) settings.timeout_seconds = timeout_seconds;
  const auto assemble = [&](const std::string& source, const cuda::Assembler::Options& options) {
    return runtime::assemble(source, with_debug_info(options, debug_info), settings, check_signals);
  };
  const auto start = [&](const std::string& source, const cuda::Assembler::Options& options) {
    return runtime::start_assembling(source, with_debug_info(options, debug_info), settings);
  };

  std::optional<nb::gil_scoped_release> released(std::in_place);
  std::vector<cuda::Program> programs;
  for (const auto& [symbol, original] : kernels) {
    ir::Kernel kernel = ir::clone(*original);
    passes::simplify(kernel, {.copies = true});
    programs.push_back(cuda::compile(kernel, target, {assemble, start}, symbol));
  }
  std::string cubin = programs.at(0).binary.cubin;
  if (programs.size() > 1) {
    const std::string source = join(programs, "\n", [](const auto& each) { return each.source; });
    cubin = assemble(source, cuda::compiler_options(target, kernels[0].second->hints)).cubin;
  }
  released.reset();
  return {nb::bytes(cubin.data(), cubin.size()), std::move(programs)};
}

using StaticAxis = std::tuple<std::uint32_t, std::uint32_t, bool, std::int64_t>;
using Compiled = std::pair<cuda::Target, const runtime::Variant*>;
using Exported = std::tuple<const ir::Kernel*, std::vector<StaticAxis>, std::vector<Compiled>>;

nb::bytes encode_kernel_file(const std::vector<Exported>& given) {
  std::vector<runtime::ExportedVariant> variants;
  for (const auto& [kernel, static_axes, compiled] : given) {
    runtime::ExportedVariant& variant =
        variants.emplace_back(runtime::ExportedVariant{ir::clone(*kernel)});
    for (const auto& [parameter, axis, is_stride, value] : static_axes)
      variant.static_axes.push_back({parameter, axis, is_stride, value});
    for (const auto& [target, made] : compiled)
      variant.compiled.push_back({target, made->gpu_program});
  }
  const std::string bytes = runtime::encode_kernel_file(variants);
  return nb::bytes(bytes.data(), bytes.size());
}

}  // namespace
}  // namespace tilewire::python

void bind_export(nb::module_& module) {
  using tilewire::cuda::Program;

  nb::class_<Program>(module, "Program")
      .def_ro("entry", &Program::entry)
      .def_ro("source", &Program::source)
      .def_prop_ro(
          "persistent",
          [](const Program& self) { return self.schedule != tilewire::ir::Schedule::direct; })
      .def_ro("threads", &Program::threads)
      .def_ro("shared_bytes", &Program::shared_bytes);
  module.def("encode_kernel_file", &tilewire::python::encode_kernel_file);
  module.def("compile_module", &tilewire::python::compile_module, "kernels"_a, "target"_a,
             "timeout_seconds"_a.none(), "debug_info"_a);
}
