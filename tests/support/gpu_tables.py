"""What the tests of tables on a GPU share. With TRITON_INTERPRET=1 they run on the CPU: see gpu/test_no_gpu.py."""

import os

import numpy as np
import pytest
import torch

from oarlock.nn import backing

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
MARKS = [] if INTERPRETED else [pytest.mark.gpu]
PAGE = 2048
SECOND_ID = 0xD1B54A32D192ED03


@pytest.fixture(autouse=True)
def small_pages(monkeypatch, lone_worker):
    monkeypatch.setattr("oarlock.table.stores.gpu.pages.PAGE_BYTES", PAGE)
    monkeypatch.setattr(backing, "GPU_TYPES", {DEVICE})
    monkeypatch.setattr(backing, "has_triton", lambda: True)  # The interpreter needs no compiler.
    with np.errstate(all="ignore"):  # The interpreter computes the lanes that are masked too.
        yield


def ids_of(count, seed):
    """Skewed, so that one id fills whole blocks, and with all 64 bits in use."""
    ranks = np.random.default_rng(seed).zipf(1.7, count).astype(np.uint64) - np.uint64(1)
    return torch.from_numpy((ranks * np.uint64(SECOND_ID)).view(np.int64))
