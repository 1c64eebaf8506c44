"""The processes that `accelerate launch` started. They exchange a few numbers, and no pickles."""

import datetime
import hashlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import get_cpu_distributed_information

from diffattn.errors import SettingError
from diffattn.jobs.batch.jobs import Job

# The first to finish waits for the last, however long that takes.
_TIMEOUT = datetime.timedelta(days=20)


class Workers:
    """The processes that share a batch, as one of them sees them."""

    def __init__(self) -> None:
        launch = get_cpu_distributed_information()
        self.index, self.count, self.local_index = launch.rank, launch.world_size, launch.local_rank
        if self.count > 1:
            PartialState(cpu=True, timeout=_TIMEOUT)

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def device(self, asked: str | None) -> str | None:
        """Return the name of this worker's device, and make an accelerator the current one."""
        kind = torch.accelerator.current_accelerator(check_available=True)
        if self.count == 1 or kind is None or asked not in (None, kind.type):
            return asked
        index = self.local_index % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        return f"{kind.type}:{index}"

    def total(self, numbers: Sequence[int]) -> list[int]:
        """Wait for all workers, and return the element-wise sums of their numbers."""
        sums = torch.tensor(numbers, dtype=torch.int64)
        if self.count > 1:
            dist.all_reduce(sums)
        return sums.tolist()

    def check_same(self, jobs: Sequence[Job]) -> None:
        """Raise unless all workers read the same jobs."""
        digest = hashlib.sha256("".join(job.name for job in jobs).encode()).digest()
        if self.total(list(digest)) != [self.count * byte for byte in digest]:
            raise SettingError(
                "The workers read different jobs. Give every machine the same file and options."
            )

    def close(self) -> None:
        if self.count > 1:
            dist.destroy_process_group()
