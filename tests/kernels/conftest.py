import os
import sys

import numpy as np
import pytest

from oarlock.kernels import engine


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """With TRITON_INTERPRET=1, CPU tensors go to the Triton kernels. test_triton.py runs the tests that way."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        if interpreted:
            patch.setattr(engine, "BACK_ENDS", dict.fromkeys(engine.BACK_ENDS, engine.BACK_ENDS["cuda"]))
        yield request.param
    assert not (interpreted and "oarlock.kernels.cpu" in sys.modules), "a case ran on the wrong back end"
