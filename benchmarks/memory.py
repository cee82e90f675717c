"""Peak tensor memory of a step, beside eager's and torch.compile's.

    python benchmarks/memory.py [WORKLOAD ...]

A peak is the most that torch's CPU allocator holds on top of the weights, the optimizer's state and the batch. It
includes the weights' copies and the kept buffers. It is a count of bytes, so a busy machine does not change it.
"""

import argparse
import gc
from dataclasses import replace

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from workloads import WORKLOADS, Step

import thunder_amp

MIB = 1 << 20
STEPS = 4


def peaks(step: Step, count: int) -> list[int]:
    """The peak of each of so many steps, starting with an empty weight cache."""
    for _ in range(2):  # these compile, and create the optimizer's state
        step()
    thunder_amp.clear_cache()
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(count):
            with record_function("step"):
                step()

    held, highest = 0, []
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "step":
            highest.append(held)
        elif event.name() == "[memory]" and highest:
            held += event.nbytes()
            highest[-1] = max(highest[-1], held)
    return highest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(sorted(unknown))}")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; peaks in MiB\n")
    columns = "Eager", "`torch.compile`", "thunder_amp", "Of the lower", "Lasting copies", "Warming up", "No cache"
    print(f"| Workload | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in arguments.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        torch._dynamo.reset()
        peers = peaks(workload.prepare(), 1)[0], peaks(workload.prepare(torch.compile), 1)[0]
        step = workload.prepare(thunder_amp.jit)
        *first, ours = peaks(step, STEPS)
        info = thunder_amp.cache_info()
        cells = [f"{peak / MIB:.1f}" for peak in (*peers, ours)] + [f"{ours / min(peers):.2f}"]
        copies = info.bytes - info.buffer_bytes
        cells += [f"{nbytes / MIB:.1f}" for nbytes in (copies, max(first))]
        cells += [f"{peaks(replace(step, cache_enabled=False), STEPS)[-1] / MIB:.1f}" if copies else ""]
        print(f"| {workload.description} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
