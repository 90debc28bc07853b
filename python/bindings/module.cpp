#include <nanobind/nanobind.h>

NB_MODULE(_core, module) { module.attr("version") = TILEWIRE_VERSION; }
