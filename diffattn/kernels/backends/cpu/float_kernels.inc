// Every kernel, multiplying in float32. Included once per vector width.
#include "vector.inc"

#include "floats.inc"

#include "attend.inc"
#include "gradients.inc"
#include "group.inc"
#include "probes.inc"
#include "sampled_errors.inc"
#include "summaries.inc"
