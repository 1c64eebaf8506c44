// Everything that is compiled once per instruction set.
#include "vector.inc"

#include "attend.inc"
#include "group.inc"
#include "summaries.inc"

#include "gradients.inc"
