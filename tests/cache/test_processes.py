"""Writes that come from another process, and weights that a distributed wrapper manages."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

import thunder_amp
from tests.cache.support import WeightCasts, assert_same, in_region, unfused

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def check(layer, compiled, x):
    with torch.no_grad():
        expected = in_region(nn.functional.linear, x, layer.weight.clone(), layer.bias.clone())
        assert_same(in_region(compiled, x), expected)
    return expected


def test_another_process_writes_to_shared_memory():
    layer, x = nn.Linear(128, 128).share_memory(), torch.randn(2, 128)
    compiled, view = unfused(layer), layer.weight.detach()
    with torch.autocast("cpu", enabled=False):
        with WeightCasts([layer.weight]) as casts:
            for _ in range(3):
                in_region(compiled, x)
        assert casts.count == 1
        before = check(layer, compiled, x)
        writer = mp.get_context("fork").Process(target=view[5, 7].add_, args=(3,))
        writer.start()
        writer.join()
        assert not torch.equal(check(layer, compiled, x), before)


def join_group(rank, size, directory):
    store = dist.FileStore(str(directory / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))


COLLECTIVES = [
    lambda weight: dist.all_reduce(weight),
    lambda weight: dist.broadcast(weight, 1),
    lambda weight: dist.recv(weight, 1) if dist.get_rank() == 0 else dist.send(weight, 0),
    lambda weight: dist.all_gather(list(weight.chunk(2)), torch.full([4, 8], 2.0)),
]


def peer(directory):
    torch.set_num_threads(1)
    join_group(1, 2, directory)
    for collective in COLLECTIVES:
        collective(torch.rand(8, 8))


@pytest.fixture
def leave_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def test_collectives_write_to_a_weight(tmp_path, leave_group):
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    compiled = unfused(layer)
    other = mp.get_context("fork").Process(target=peer, args=(tmp_path,), daemon=True)
    other.start()
    join_group(0, 2, tmp_path)
    for collective in COLLECTIVES:
        check(layer, compiled, x)
        before = check(layer, compiled, x)
        collective(layer.weight.data)
        assert not torch.equal(check(layer, compiled, x), before)
    other.join()
    assert other.exitcode == 0 and thunder_amp.cache_info().hits > 0


def test_ddp_casts_once_a_step_under_accumulation(tmp_path, leave_group):
    join_group(0, 1, tmp_path)
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    model = nn.parallel.DistributedDataParallel(unfused(layer), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
    with WeightCasts(layer.parameters()) as casts:
        for _ in range(3):
            with model.no_sync():
                in_region(model, x).sum().backward()
            in_region(model, x).sum().backward()
            optimizer.step()
    assert casts.count == 3 * 2
    check(layer, model, x)


def test_fsdp_trains_as_eager_and_leaves_no_copies(tmp_path, leave_group):
    from torch.distributed.fsdp import fully_shard

    join_group(0, 1, tmp_path)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))

    def train(compiler):
        torch.manual_seed(0)
        model = nn.Sequential(*(compiler(nn.Linear(8, 8)) for _ in range(2)))
        for block in model:
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
        optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(3):
            outputs.append(in_region(model, torch.randn(4, 8)))
            assert thunder_amp.cache_info().bytes == 0
            outputs[-1].sum().backward()
            optimizer.step()
        return outputs

    assert_same(train(unfused), train(lambda block: block))
    assert thunder_amp.cache_info().misses > 0
