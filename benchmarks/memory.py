"""Peak tensor memory of a training step, beside eager's.

    python benchmarks/memory.py [WORKLOAD ...] [--weight-cache always] [--no-fusion]

A peak is the weights, the optimizer's state and the batch, plus the most that torch's CPU allocator held on
top of them. It is a count of bytes, so it does not depend on how busy the machine is.
"""

import argparse
import gc

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from workloads import WORKLOADS, Step

import thunder_amp

MIB = 1 << 20


def resident_bytes(step: Step) -> int:
    assert step.optimizer is not None
    state = [value for values in step.optimizer.state.values() for value in values.values()]
    return sum(t.nbytes for t in (*step.model.parameters(), *step.model.buffers(), *step.batch, *state))


def peaks(step: Step, count: int) -> list[int]:
    """The peak of each of so many steps, starting with an empty weight cache."""
    thunder_amp.clear_cache()
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(count):
            with record_function("training step"):
                step()

    held, highest = 0, []
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "training step":
            highest.append(held)
        elif event.name() == "[memory]" and highest:
            held += event.nbytes()
            highest[-1] = max(highest[-1], held)
    return [resident_bytes(step) + peak for peak in highest]


def eager_peak(step: Step) -> int:
    """Without a step to warm up, which takes a minute for distilgpt2 on a CPU that lacks bfloat16."""
    assert step.optimizer is not None
    for weight in step.optimizer.param_groups[0]["params"]:
        weight.grad = torch.zeros_like(weight)
    step.optimizer.step()  # creates its state
    step.optimizer.zero_grad()
    return peaks(step, 1)[0]


def compiled_peaks(step: Step) -> list[int]:
    """Of the first step, and of the second, which is like all later ones."""
    step()  # compiles, and creates the optimizer's state
    return peaks(step, 2)


def main() -> None:
    training = [name for name, workload in WORKLOADS.items() if workload.training]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(training)} (all)")
    parser.add_argument("--weight-cache", default="auto", choices=["auto", "region", "always"])
    parser.add_argument("--no-fusion", action="store_true", help="run every op with torch's own kernel")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(training):
        parser.error(f"not a training workload: {', '.join(sorted(unknown))}")
    options = {"weight_cache": arguments.weight_cache} | ({"executors": ["torch"]} if arguments.no_fusion else {})

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {options}; peaks in MiB\n")
    print("| Workload | eager | thunder_amp | ratio | first step | ratio |\n|---|--:|--:|--:|--:|--:|")
    for name in arguments.workloads or training:
        workload = WORKLOADS[name]
        eager = eager_peak(workload.prepare())
        first, later = compiled_peaks(workload.prepare(lambda model: thunder_amp.jit(model, **options)))
        cells = (f"{peak / MIB:.1f} | {peak / eager:.2f}" for peak in (later, first))
        print(f"| {workload.description} | {eager / MIB:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
