#include <nanobind/nanobind.h>

void bind_errors(nanobind::module_& module);
void bind_dtype(nanobind::module_& module);
void bind_builder_kernel(nanobind::module_& module);
void bind_builder(nanobind::module_& module);
void bind_arrays(nanobind::module_& module);
void bind_launch(nanobind::module_& module);
void bind_world(nanobind::module_& module);
void bind_channels(nanobind::module_& module);
void bind_processes(nanobind::module_& module);
void bind_nvshmem(nanobind::module_& module);
void bind_environment(nanobind::module_& module);
void bind_timer(nanobind::module_& module);
void bind_export(nanobind::module_& module);
void bind_memory(nanobind::module_& module);
void bind_call_keys(nanobind::module_& module);
void bind_observation(nanobind::module_& module);

NB_MODULE(_core, module) {
  // Caches hold types for the life of the process, and programs hold kernels as they exit.
  nanobind::set_leak_warnings(false);
  module.attr("version") = TILEWIRE_VERSION;
  bind_errors(module);
  bind_dtype(module);
  bind_builder_kernel(module);
  bind_builder(module);
  bind_arrays(module);
  bind_launch(module);
  bind_world(module);
  bind_channels(module);
  bind_processes(module);
  bind_nvshmem(module);
  bind_environment(module);
  bind_timer(module);
  bind_export(module);
  bind_memory(module);
  bind_call_keys(module);
  bind_observation(module);
}
