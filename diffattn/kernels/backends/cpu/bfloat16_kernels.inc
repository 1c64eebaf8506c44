// The kernels that multiply matrices, on bfloat16. Included once per set of instructions.
constexpr int kLanes = 16, kVectors = 2;
#include "vector.inc"

#include "bfloat16.inc"

#include "attend.inc"
#include "probes.inc"
#include "sampled_errors.inc"
