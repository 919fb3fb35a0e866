"""Layers under DDP and FSDP2."""

import pytest
import torch
import torch.distributed as dist
from catalogue import LINEAR_GELU
from subject import K, M, N, Subject
from support import DEVICE, ON_GPU, randn, run_script
from torch.distributed.device_mesh import init_device_mesh


def test_ddp_with_two_cpu_processes(tmp_path):
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
    printed = run_script("script_ddp.py", tmp_path / "store", **on_cpu)
    assert "rank 0 agrees" in printed
    assert "rank 1 agrees" in printed


@pytest.fixture
def group_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=0, world_size=1)
    yield init_device_mesh(DEVICE, (1,))
    dist.destroy_process_group()


def test_fsdp2_with_fp32_parameters(group_of_one):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # Slow to import.

    subject = Subject(LINEAR_GELU)
    layer = subject.module.LinearGeluTanh(K, N, device=DEVICE)
    narrow = {n: p.detach().bfloat16().requires_grad_() for n, p in layer.named_parameters()}
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(layer, mesh=group_of_one, mp_policy=policy, reshard_after_forward=True)
    for _ in range(2):  # The parameters' memory is freed and found anew in between.
        layer.zero_grad()
        input, upstream = randn(M, K, requires_grad=True), randn(M, N)
        result = layer(input)
        result.backward(upstream)
        found = {name: p.grad.to_local().bfloat16() for name, p in layer.named_parameters()}
        subject.check_result(result, input=input, **narrow)
        subject.check_gradients(found | {"input": input.grad}, upstream, input=input, **narrow)
