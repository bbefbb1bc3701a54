import os

import pytest
import torch
from backends import BACKENDS, CUDA_BACKENDS
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    with request.param.active():
        yield request.param


@pytest.fixture(params=CUDA_BACKENDS, ids=str)
def cuda(request):
    with request.param.active():
        yield request.param


@pytest.fixture(autouse=True)
def _leave_a_broken_context(request):
    """After an illegal access every CUDA call fails, so a worker ends, and xdist starts another."""
    yield
    if request.node.get_closest_marker("gpu") and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
