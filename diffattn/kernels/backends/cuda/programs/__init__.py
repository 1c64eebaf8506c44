"""The Triton programs.

No program is specialised on lengths, so a new length compiles nothing. Addresses use 64 bits.
"""

# ruff: noqa: F401  (these imports list the programs that are launched)

from diffattn.kernels.backends.cuda.programs.attention import (
    attend,
    list_exact_blocks,
    round_keys,
    round_queries,
)
from diffattn.kernels.backends.cuda.programs.attention_locality import (
    metrics,
    probe_tiles,
    share_of_best,
)
from diffattn.kernels.backends.cuda.programs.block_planning import (
    probe_blocks,
    probe_tail,
    weigh_tail,
)
from diffattn.kernels.backends.cuda.programs.blocks import fill_blocks
from diffattn.kernels.backends.cuda.programs.choose_token_order import (
    compare_blocks,
    keep_better,
    misplaced_share,
    sample_probes,
)
from diffattn.kernels.backends.cuda.programs.density_budget import (
    mark_for_count,
    mark_for_density,
    mark_for_tolerance,
)
from diffattn.kernels.backends.cuda.programs.explicit_keys import key_probabilities, merge_keys
from diffattn.kernels.backends.cuda.programs.gradients import pull_back
from diffattn.kernels.backends.cuda.programs.ranking import rank_across_heads, rank_within_heads
from diffattn.kernels.backends.cuda.programs.sampling import (
    draw_samples,
    sample_blocks,
    sample_errors,
)
from diffattn.kernels.backends.cuda.programs.summaries import covariance, summarise
from diffattn.kernels.backends.cuda.programs.token_grouping import project, split
from diffattn.kernels.backends.cuda.programs.top_k import mark_best
from diffattn.kernels.backends.cuda.programs.weighted_summaries import (
    summarise_tilted,
    tilted_slope,
)
