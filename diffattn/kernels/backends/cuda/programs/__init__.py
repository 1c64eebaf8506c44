"""The Triton programs.

Lengths are not specialised on, so a new sequence length compiles nothing. All offsets are 64-bit.
"""

from diffattn.kernels.backends.cuda.programs.attention import attend, list_exact_blocks
from diffattn.kernels.backends.cuda.programs.blocks import fill_blocks
from diffattn.kernels.backends.cuda.programs.budget import (
    mark_for_count,
    mark_for_density,
    mark_for_tolerance,
)
from diffattn.kernels.backends.cuda.programs.comparing import (
    compare_blocks,
    keep_better,
    misplaced_share,
    sample_probes,
)
from diffattn.kernels.backends.cuda.programs.explicit import key_probabilities, merge_keys
from diffattn.kernels.backends.cuda.programs.gradients import pull_back
from diffattn.kernels.backends.cuda.programs.grouping import project, split
from diffattn.kernels.backends.cuda.programs.int8 import round_keys, round_queries
from diffattn.kernels.backends.cuda.programs.locality import metrics, probe_tiles, share_of_best
from diffattn.kernels.backends.cuda.programs.planning import (
    probe_blocks,
    probe_tail,
    weigh_tail,
)
from diffattn.kernels.backends.cuda.programs.ranking import rank_across_heads, rank_within_heads
from diffattn.kernels.backends.cuda.programs.sampling import (
    draw_samples,
    sample_blocks,
    sample_errors,
)
from diffattn.kernels.backends.cuda.programs.selection import mark_best
from diffattn.kernels.backends.cuda.programs.summaries import covariance, summarise
from diffattn.kernels.backends.cuda.programs.tilted import summarise_tilted, tilted_slope

__all__ = [
    "attend",
    "compare_blocks",
    "covariance",
    "draw_samples",
    "fill_blocks",
    "keep_better",
    "key_probabilities",
    "list_exact_blocks",
    "mark_best",
    "mark_for_count",
    "mark_for_density",
    "mark_for_tolerance",
    "merge_keys",
    "metrics",
    "misplaced_share",
    "probe_blocks",
    "probe_tail",
    "probe_tiles",
    "project",
    "pull_back",
    "rank_across_heads",
    "rank_within_heads",
    "round_keys",
    "round_queries",
    "sample_blocks",
    "sample_errors",
    "sample_probes",
    "share_of_best",
    "split",
    "summarise",
    "summarise_tilted",
    "tilted_slope",
    "weigh_tail",
]
