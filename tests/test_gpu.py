"""Runs wherever CUDA is present: `pytest -m gpu`."""

import math

import pytest
import torch
from torch import nn

import tensormagic as tm

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.int64, torch.bool, torch.complex64]
)
def test_statistics_match_the_cpu(dtype):
    values = (torch.randn(3000, 2000) * 5).to(dtype)
    here, there = tm.describe(values.T).stats, tm.describe(values.cuda().T).stats
    assert (there.min, there.max, there.mean, there.std) == pytest.approx(
        (here.min, here.max, here.mean, here.std), abs=1e-4
    )
    assert there.zeros == here.zeros


def test_pinned_memory_and_device_totals():
    held = torch.ones(1000, device="cuda")
    assert "pinned" in repr(tm.describe(torch.ones(2).pin_memory()))
    assert tm.memory().totals[str(held.device)] >= 4000


def test_a_nan_is_found_on_the_backward_thread():
    x = torch.zeros(2, device="cuda", requires_grad=True)
    with tm.trace() as report:
        root = x.sqrt()
        (root * 0).sum().backward()
    assert "x.sqrt()" in report.findings[0].location


def test_a_tensor_left_on_the_cpu_is_named():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError), tm.trace() as report:
        mask = torch.ones(2)
        x * mask
    assert report.findings[0].kind == "device_mismatch" and "mask =" in report.findings[0].location


def test_draws_are_shared_and_the_cuda_rng_is_restored():
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout())
    state = torch.cuda.get_rng_state()
    report = tm.compare(lambda: model(torch.randn(32, 64)).sum().backward(), devices="cuda")
    report.assert_close(1e-5)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert report.variants[0].peak_bytes >= 2 * 64 * 64 * 4 and report.variants[0].time


def test_tf32_differs_from_float32_and_its_flags_are_restored():
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere or later")
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    exact, rounded = tm.compare(lambda x: x @ x, torch.randn(512, 512), dtypes="float32,tf32", devices="cuda").variants
    assert exact.outputs[0].relative_error < 1e-5 < rounded.outputs[0].relative_error < 1e-2
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == before


def test_blame_and_remedy_work_on_cuda():
    report = tm.compare(lambda x: x.square().mean().sqrt(), torch.full((8,), 300.0), dtypes="half", devices="cuda")
    assert report.variants[0].outputs[0].badness == math.inf
    assert report.findings[0].kind == "overflow" and "(checked)" in report.findings[0].fix


@pytest.mark.parametrize("kernel", ["foreach", "fused"])
def test_a_training_step_that_is_already_on_the_gpu(kernel):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).cuda()
    optimizer, x = torch.optim.AdamW(model.parameters(), **{kernel: True}), torch.randn(16, 8, device="cuda")

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    step()
    tm.compare(step, devices="cpu,cuda", outputs="result").assert_close(1e-4)


def test_a_device_generator_gives_the_same_draws():
    def draw(device):
        return torch.randn(8, generator=torch.Generator(device).manual_seed(0), device=device)

    tm.compare(draw, torch.device("cuda"), devices="cuda").assert_close(1e-6)


def test_blame_passes_through_fused_attention():
    def program(x):
        lossy = (x + 1000) - 1000
        return nn.functional.scaled_dot_product_attention(lossy, lossy, lossy)

    report = tm.compare(program, torch.randn(1, 2, 16, 32), dtypes="float16", devices="cuda")
    assert "x + 1000" in report.findings[0].location
