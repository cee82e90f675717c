"""What each of two gloo processes runs for test_distributed.py. Each case compares with eager under the same engine."""

import contextlib
import copy
import datetime
import functools
import json
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import thunder
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

import thunder_amp
from tests.autograd.support import Products, large_layers
from tests.helpers import EXACT, ROUNDED, assert_same, eager, unfused
from tests.inspection.test_check import Plant


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return (x * self.weight).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(8, 4)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def dynamo(module, **options):
    module.compile(backend="thunder_amp", options={"executors": ["torch"], **options})
    return module


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


@contextlib.contextmanager
def unsynchronized(model):
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with model.no_sync():
            yield


def train(model):
    """Two steps of two batches each, on data that differs between the ranks."""
    data = torch.Generator().manual_seed(dist.get_rank())
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        for region in (unsynchronized(model), contextlib.nullcontext()):
            with region:
                with torch.autocast("cpu", dtype=torch.bfloat16):
                    y = model(torch.randn(4, 8, generator=data))
                y.float().square().mean().backward()
            seen += [y, {name: p.grad if p.grad is None else whole(p.grad) for name, p in model.named_parameters()}]
        optimizer.step()
        optimizer.zero_grad()
    return seen, {name: whole(x) for name, x in model.state_dict().items()}


def like_eager(build, jit=unfused, tolerance=EXACT):
    results = []
    for wrap in (eager, jit):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = build(wrap)
        results.append(train(model))
    assert_same(results[1], results[0], tolerance)
    ours = [stats for stats in map(thunder.compile_stats, model.modules()) if stats is not None]
    assert ours and all(stats.calls >= 4 and stats.cache_misses <= 1 and not stats.recompilations for stats in ours)
    return model


def sharded(block, root=lambda model, shard: shard(model), **settings):
    model = Model()
    shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (2,)), **settings)
    for index, layer in enumerate(model.layers):
        model.layers[index] = block(layer, shard)
    return root(model, shard)


def shard_only(module, shard):
    return shard(module)


def compile_then_shard_blocks(jit, **settings):
    model = jit(Model())
    for module in (*model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **settings)
    return model


def sharded_layer(jit):
    """Small, since each kernel takes seconds. That of the backward reads a weight that was freed in between."""
    mesh = init_device_mesh("cpu", (2,))
    return fully_shard(nn.Sequential(nn.Linear(8, 8), fully_shard(jit(Scale()), mesh=mesh)), mesh=mesh)


def dynamo_blocks(jit, **settings):
    return sharded(lambda block, shard: shard(block) if jit is eager else dynamo(shard(block)), **settings)


FSDP_ORDERS = {
    "fully_shard(jit(block))": lambda jit, **kw: sharded(lambda block, shard: shard(jit(block)), **kw),
    "jit(fully_shard(block))": lambda jit, **kw: sharded(lambda block, shard: jit(shard(block)), **kw),
    "fully_shard(jit(root)) alone": lambda jit, **kw: sharded(lambda x, _: x, lambda x, shard: shard(jit(x)), **kw),
    "jit(root) after its blocks": lambda jit, **kw: sharded(shard_only, lambda x, shard: jit(shard(x)), **kw),
    "jit(root) before its blocks": compile_then_shard_blocks,
    "fully_shard(block).compile()": dynamo_blocks,
}
MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def no_whole_copy_is_kept():
    for lifetime in ("auto", "always"):
        thunder_amp.clear_cache()
        model = FSDP_ORDERS["jit(fully_shard(block))"](functools.partial(unfused, weight_cache=lifetime))
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = model(torch.randn(4, 8))
            assert thunder_amp.cache_info().misses == 8 and thunder_amp.cache_info().bytes == 0
        y.sum().backward()
        assert thunder_amp.cache_info().bytes == 0


def a_split_is_announced_and_keeps_the_policy():
    model = sharded(shard_only, lambda x, shard: unfused(shard(x), policy={"layers.1.up": "fp32"}))
    with pytest.warns(UserWarning, match=r"layers.0, layers.1\) are now compiled in place"):
        train(model)
    traces = [thunder.last_traces(layer)[0].bound_symbols for layer in model.layers]
    dtypes = [[op.output.meta.dtype for op in ops if op.sym.name == "linear"] for ops in traces]
    assert dtypes == [[torch.bfloat16, torch.bfloat16], [torch.float32, torch.bfloat16]]


def a_function_around_sharded_blocks_is_refused():
    model = sharded(shard_only)
    with pytest.raises(thunder_amp.UnsupportedError, match=r"thunder_amp.jit\(model"):
        unfused(lambda x: model(x), fullgraph=True)(torch.randn(4, 8))


def a_function_around_ddp_is_refused():
    model = DDP(Model())
    with pytest.raises(thunder_amp.UnsupportedError, match=r"thunder_amp.jit\(model"):
        unfused(lambda x: model(x), fullgraph=True)(torch.randn(4, 8))


def ddp_under_dynamo():
    torch.compiler.reset()
    model = nn.Sequential(Block(), nn.Linear(8, 2**15), nn.Linear(2**15, 8), Block())  # buckets hold 1 MiB
    models = [DDP(copy.deepcopy(model), bucket_cap_mb=1) for _ in range(2)]
    compiled = torch.compile(models[0], backend="thunder_amp", options={"executors": ["torch"]})
    assert_same(train(compiled)[0][::2], train(models[1])[0][::2])
    assert_same(*([p.detach() for p in model.parameters()] for model in models))
    assert len(thunder_amp.last_graphs(compiled)) > 1  # one for each bucket


def the_all_reduce_overlaps_the_backward():
    torch.manual_seed(0)
    original, results = large_layers(), []
    for jit in (eager, unfused):
        model, products, started = DDP(jit(copy.deepcopy(original)), bucket_cap_mb=1), Products(), []

        def reduce(state, bucket, products=products, started=started):
            started.append(products.count)
            return allreduce_hook(state, bucket)

        model.register_comm_hook(None, reduce)
        for _ in range(2):  # after the first step DDP orders its buckets by arrival
            model.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                y = model(torch.full((4, 512), dist.get_rank() + 1.0))
            products.count = 0
            started.clear()
            with products:
                y.float().square().mean().backward()
        assert products.count == 15 and started[0] < products.count / 2, (products.count, started)
        results.append([parameter.grad for parameter in model.parameters()])
    assert_same(results[1], results[0])


def reports_leave_training_as_it_was(order):
    """Before the first call, and between a forward and its backward. One rank runs the model more often."""
    results = []
    for with_reports in (False, True):
        torch.manual_seed(0)
        torch.compiler.reset()
        model, x = FSDP_ORDERS[order](unfused, mp_policy=MIXED), torch.randn(4, 8)
        if with_reports:
            verdict = thunder_amp.check(model, x)
            assert verdict.ok and verdict.comparisons[0].dtype is torch.bfloat16, verdict
            names = {c.name for c in verdict.comparisons if c.kind == "gradient"}
            assert names == dict(model.named_parameters()).keys()
        y = model(x)
        if with_reports:
            report = thunder_amp.find_overflow(model, x / dist.get_rank())
            assert (report.cause, report.bad_input) == [("input", "x"), (None, None)][dist.get_rank()], report
        y.sum().backward()
        results.append(train(model))
    assert_same(*results)
    assert thunder_amp.explain(model).calls


def check_finds_a_fault_in_a_sharded_block():
    faults = iter([[], [Plant(torch.ops.aten.tanh.default, torch.neg)]])
    model = sharded(lambda block, shard: shard(unfused(block, transforms=next(faults))), mp_policy=MIXED)
    verdict = thunder_amp.check(model, torch.randn(4, 8))
    assert not verdict.ok and verdict.module.startswith("layers.1"), verdict


def find_overflow_mends_a_sharded_model():
    torch.manual_seed(0)
    model, x = Model(), torch.randn(4, 8)
    nn.init.constant_(model.layers[1].norm.bias, 1.0)
    nn.init.constant_(model.layers[1].up.weight, 2e4)
    for module in (*model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.float16))
    report = thunder_amp.find_overflow(model, x)
    assert (report.cause, report.module, report.region) == ("overflow", "layers.1.up", ("cpu", torch.float16)), report
    assert report.tried_compiled
    model = unfused(model, policy=report.policy)
    model.forward = torch.autocast(*report.region)(model.forward)
    assert thunder_amp.find_overflow(model, x).ok and thunder_amp.check(model, x).ok


CASES = {
    "DDP(jit(model))": functools.partial(like_eager, lambda jit: DDP(jit(Model()))),
    "jit(DDP(model))": functools.partial(like_eager, lambda jit: jit(DDP(Model()))),
    "DDP, with gradients as views of buckets": functools.partial(
        like_eager, lambda jit: DDP(jit(Model()), gradient_as_bucket_view=True, find_unused_parameters=True)
    ),
    **{name: functools.partial(like_eager, build) for name, build in FSDP_ORDERS.items()},
    **{
        f"{name}, mixed precision": functools.partial(like_eager, functools.partial(build, mp_policy=MIXED))
        for name, build in list(FSDP_ORDERS.items())[:4]
    },
    **{
        f"reports on {order}": functools.partial(reports_leave_training_as_it_was, order)
        for order in ("fully_shard(jit(block))", "jit(root) after its blocks", "fully_shard(block).compile()")
    },
    "fully_shard, fused": functools.partial(like_eager, sharded_layer, thunder_amp.jit, ROUNDED),
    **{
        case.__name__: case
        for case in (
            check_finds_a_fault_in_a_sharded_block,
            find_overflow_mends_a_sharded_model,
            ddp_under_dynamo,
            the_all_reduce_overlaps_the_backward,
            no_whole_copy_is_kept,
            a_split_is_announced_and_keeps_the_policy,
            a_function_around_sharded_blocks_is_refused,
            a_function_around_ddp_is_refused,
        )
    },
}


def main(folder, rank):
    warnings.filterwarnings("ignore", ".* are now compiled in place")
    warnings.simplefilter("error", thunder_amp.FallbackWarning)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    outcomes = {}
    for name, case in CASES.items():
        torch.manual_seed(0)
        try:
            case()
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
