"""Every test that takes `device` runs on each device present, so on a GPU machine these are the GPU tests."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import safeops

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DEVICES = ["cpu", *(f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2)))]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["immediate", "deferred"])
def timing(request):
    with safeops.configure(timing=request.param):
        yield request.param


@pytest.fixture
def deferred():
    """What a GPU gives."""
    with safeops.configure(timing="deferred"):
        yield


@pytest.fixture
def patched():
    with safeops.patch_transformers():
        yield


@pytest.fixture(autouse=True)
def _leaves_no_fault():
    torch.manual_seed(0)
    yield
    safeops.check()
    # A fault that one test caught must not keep the gates in for the next.
    with safeops.configure(timing="deferred"):
        pass
