"""The most memory that this process has held on a device."""

import re
from pathlib import Path

import torch

_PROCESS = Path("/proc/self")


def peak_bytes(device: torch.device) -> int | None:
    """Since the process began, or since `reset_peak`. None where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or not _PROCESS.exists():
        return None
    found = re.search(r"VmHWM:\s*(\d+)", (_PROCESS / "status").read_text())
    return 1024 * int(found[1]) if found else None


def reset_peak(device: torch.device) -> bool:
    """Start again from what is held now. False where that cannot be done."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return True
    try:
        (_PROCESS / "clear_refs").write_text("5")
    except OSError:
        return False
    return True


def in_words(count: int | None) -> str:
    return "unknown" if count is None else f"{count / 2**30:.2f} GiB"
