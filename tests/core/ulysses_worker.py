"""One of two processes: each case on one device, and then under Ulysses. Prints JSON."""

import json
import sys
from unittest import mock

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig

import diffattn
from diffattn import DeLeak, Maps, Reweight
from tests import conformance, tiny
from tests.checks import distance

EVEN = {"height": 24, "width": 32}
# Arguments, and whether its text splits unevenly. Gloo cannot gather a picture that does.
CASES = {
    "flux": (EVEN, False),
    "flux kontext": (EVEN | {"max_area": 24 * 32, "max_sequence_length": 11}, True),
    "wan": ({"height": 64}, False),
    "flux2": (EVEN, False),
    "qwen-image": ({"height": 64, "prompt": [tiny.PROMPT, "horse beside cow"]}, True),
}


def stacks(case):
    one_head = [
        Reweight({"cow": 9}, heads=1),
        DeLeak(["cow", "horse"], preset="compact", image_image=True),
        Maps("cow", heads=0),
    ]
    found = {"all five": conformance.stack_of(case, conformance.ALL_FIVE)[0], "by head": one_head}
    for name in conformance.METHODS if case is tiny.CASES["wan"] else ():
        found[name] = conformance.stack_of(case, [name, "Reweight", "Maps"])[0]
    return found


def results(case, pipe, arguments):
    found = {"plain": case.run(pipe, **arguments, **conformance.QUICK)}
    for name, processors in stacks(case).items():
        with diffattn.attach(pipe, *processors):
            found[name] = case.run(pipe, **arguments, **conformance.QUICK)
        found[f"map, {name}"] = processors[-1]["cow"]
    return found


def parallelise(pipe, **settings):
    # Diffusers divides by the number of accelerators, and there are none.
    with mock.patch.object(torch.accelerator, "device_count", return_value=1):
        pipe.transformer.enable_parallelism(config=ContextParallelConfig(**settings))


def main(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    report = {}
    for name, (arguments, is_uneven) in CASES.items():
        case = tiny.CASES[name]
        pipe = case.pipe()
        alone = results(case, pipe, arguments)
        parallelise(pipe, ulysses_degree=2, ulysses_anything=is_uneven)
        together = results(case, pipe, arguments)
        report[name] = {key: distance(together[key], alone[key]) for key in alone}
        report[name]["effect"] = min(distance(alone[key], alone["plain"]) for key in stacks(case))

    case = tiny.CASES["flux"]
    pipe = case.pipe()
    try:
        with diffattn.attach(pipe, Reweight({"cow": 2})):
            parallelise(pipe, ring_degree=2)
            case.run(pipe, **EVEN)
    except diffattn.DiffAttnError as error:
        report["ring"] = str(error)
    print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
