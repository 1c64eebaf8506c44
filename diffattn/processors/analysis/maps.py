from collections.abc import Iterator

from torch import Tensor

from diffattn.extend import Call, Edit, Observe
from diffattn.processors.analysis.observer import WordObserver


class Maps(WordObserver):
    """Record where the picture attends to words. The output does not change.

    maps[word] is the word's final attention probability, summed over its tokens and averaged over
    heads, layers and steps. After DAAM (Tang et al., 2022).
    """

    def edits(self, call: Call) -> Iterator[Edit]:
        keys = call.find(self.words)

        def record(p: Tensor) -> None:
            call.state.add_heads(call, p[:, :, call.picture] @ keys.members[:, None].to(p.dtype))

        yield Observe(keys.positions, record)
