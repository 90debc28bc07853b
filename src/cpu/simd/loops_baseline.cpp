#include "cpu/simd/vector_loops.h"

constinit const tilewire::cpu::VectorLoops tilewire::cpu::kBaselineLoops =
    vector_loops_named("baseline");
