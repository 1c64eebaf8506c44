"""Compile every shipped Triton configuration for real chips, without a GPU: `make cuda-check`.

Fails on register spills in a matrix loop, on too much shared memory, and on a missing wgmma. A
tiling that caps its registers may spill in the short loops after the main one: that is its price.
"""

import argparse
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from diffattn.kernels import checks
from diffattn.kernels.backends import cuda
from diffattn.kernels.backends.cuda import programs, tiling
from diffattn.kernels.explicit_keys import ExplicitKeys
from diffattn.kernels.planning.blocks import TokenOrder, into_blocks
from diffattn.kernels.planning.plan import (
    BackwardInputs,
    BlockedInputs,
    Filter,
    Plan,
    Sparsity,
    Tail,
)

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # per block, by compute capability


class AbsentGpu:
    """Enough of a driver for Triton to specialise and compile as it would for a launch."""

    def __init__(self, chip):
        self.chip = chip

    def get_current_device(self):
        return self.chip

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.chip, 32)


def launch_everything(dtype, dim):
    x = torch.zeros(1, 256, 2, dim, dtype=dtype).transpose(1, 2)
    order = torch.arange(256).expand(1, 2, -1)
    keys, per_block = into_blocks(order, 64), torch.zeros(1, 2, 4, dim)
    tilings = {tiling.for_attention(x, dim, size): size for size in (128, 64)}
    for size in tilings.values():
        table = torch.zeros(1, 2, 256 // size, 4)
        tail = Tail(per_block, per_block, table)
        pisa = tail._replace(slope=torch.zeros(1, 2, dim, dim))
        grouped = tail._replace(offsets=per_block[:, :, : 256 // size])
        refined = grouped._replace(slope=pisa.slope, bounds=per_block[:, :, :1])
        plan = Plan(into_blocks(order, size), keys, table.bool())
        for each in (None, pisa, grouped, refined):
            cuda.attend(x, x, x, plan._replace(tail=each), 0.1)
        cuda.attend(x, x, x, plan._replace(tail=refined, mean_key=per_block[:, :, :1]), 0.1)
    plan, per_query = Plan(keys, keys, torch.ones(1, 2, 4, 4).bool()), torch.zeros(1, 2, 256)
    for each in (Filter(torch.zeros(256)), Filter(None, per_query, per_block[:, :, :1])):
        cuda.attend(x, x, x, plan._replace(filter=each), 0.1)
    cuda.gradients(x, x, x, plan, 0.1, BackwardInputs(x, per_query, per_query))
    cuda.probe_peak(per_block, x, keys)
    cuda.moments(x, keys)
    cuda.covariance(x, x, keys, per_block)
    budgets = [Sparsity("adaptive", each) for each in (0.5, torch.ones(1))]
    budgets += [Sparsity("grouped", 0.5), Sparsity("adaptive", 0.5, tolerance=0.1)]
    for blocks in (keys, *(into_blocks(order.new_zeros(1, 2, n * 64), 64) for n in (40, 128))):
        for sparsity in budgets:
            cuda.plan_grouped(BlockedInputs(x, x, x, blocks, blocks, 0.1), sparsity)
    long = torch.zeros(1, 1, 2**14, dim, dtype=dtype)
    order = torch.arange(2**14).int().view(1, 1, -1)
    for measure in (False, True):
        cuda.by_content(long, long, order, order, (256, 256), 0.1, measure)
    for rest in (order, order.to(torch.uint16)):
        side = TokenOrder(order[..., :3], rest, 64)
        for key_mask in (None, torch.ones(1, 2**14).bool()):
            cuda.into_blocks(side, side, key_mask)
    for size in (16, 2**11, 2**14):
        cuda.best(torch.zeros(1, size), 3)
    table, mask = torch.zeros(1, 1, 256, 3), torch.zeros(1, 1, 1, 256)
    words = ExplicitKeys(torch.arange(5), 3, table, table, mask)
    cuda.merge(x, x, x, words, (x, per_query), 0.1)
    cuda.merged_lse(x, x, words, per_query, 0.1)
    cuda.probabilities(x, x, words, per_query, 0.1)


def spills_in_matrix_loops(cubin):
    """For each loop, in their order."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        sass = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name],
            text=True,
            stderr=subprocess.DEVNULL,
        )
    lines = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    assert lines, "the disassembly could not be read"
    spills = []
    for end, text in lines.items():
        if jump := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text):
            loop = {at: each for at, each in lines.items() if int(jump[1], 16) <= at <= end}
            # Barrier waits are laid out after the exit and jump back, which makes no loop.
            if not any(each.startswith("EXIT") for each in loop.values()) and any(
                "MUFU.EX2" in each for each in loop.values()
            ):
                spills.append(sum(bool(re.search(r"\b(LDL|STL)\b", x)) for x in loop.values()))
    return spills


def check(chip, dtype, dim):
    triton.runtime.driver.set_active(AbsentGpu(chip))
    tiling.is_hopper = lambda _: chip == 90
    kernels = {}
    shipped = {name: p for name, p in vars(programs).items() if isinstance(p, triton.JITFunction)}
    assert shipped
    for program in shipped.values():

        def compile_only(*args, program=program, **kwargs):
            kernel = triton.JITFunction.run(program, *args, **{**kwargs, "warmup": True})
            kernels[kernel.hash] = kernel

        program.run = compile_only
    launch_everything(dtype, dim)

    names = {kernel.name for kernel in kernels.values()}
    names |= {"round_keys", "round_queries"} if dtype == torch.float32 else set()  # simulated
    faults = [f"{name} is never compiled here" for name in shipped if name not in names]
    for number, kernel in enumerate(kernels.values()):
        name = f"sm_{chip} {dtype} head {dim}, {kernel.name} ({number})"
        if kernel.metadata.shared > SHARED_KIB[chip] * 1024:
            faults.append(f"{name}: {kernel.metadata.shared // 1024} KiB of shared memory")
        if kernel.name in ("attend", "probe_blocks", "probe_tail", "pull_back"):
            loops = spills_in_matrix_loops(kernel.asm["cubin"])
            if spills := sum(loops[:1] if kernel.metadata.maxnreg else loops):
                faults.append(f"{name}: {spills} spills in a main loop")
            if chip == 90 and dtype != torch.float32 and "wgmma" not in kernel.asm["ptx"]:
                faults.append(f"{name}: no wgmma")
    print(f"sm_{chip} {dtype} head {dim}: {len(kernels)} kernels", *faults, sep="\n  ", flush=True)
    return len(kernels), len(faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", type=int, nargs="+", default=list(SHARED_KIB))
    parser.add_argument("--dtypes", nargs="+", default=[str(each)[6:] for each in checks.DTYPES])
    parser.add_argument("--widths", type=int, nargs="+", default=tiling.WIDTHS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    dtypes = [getattr(torch, name) for name in options.dtypes]
    cases = product(options.chips, dtypes, options.widths)
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        compiled, faults = map(sum, zip(*pool.map(check, *zip(*cases, strict=True)), strict=True))
    print(f"Triton {triton.__version__}: {compiled} kernels compiled, {faults} faults")
    raise SystemExit(faults > 0)
