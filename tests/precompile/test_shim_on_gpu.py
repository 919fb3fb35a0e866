"""What the shim built with the GPU hidden is all that training on that GPU needs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kgen.runtime.precompile.gpus import _TARGET_GPUS

SHAPE = "1-300,256,512"


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.gpu
def test_training_over_every_m_compiles_nothing(cache, form):
    card = torch.cuda.get_device_properties(0)
    own = (f"sm_{card.major}{card.minor}", card.multi_processor_count)
    names = [name for name, gpu in _TARGET_GPUS.items() if (gpu.arch, gpu.sms) == own]
    if not names:
        pytest.skip(f"--gpu has no name for {card.name}")

    from triton.backends.nvidia.driver import libcuda_dirs

    image = {"TRITON_CACHE_DIR": str(cache), "TRITON_LIBCUDA_PATH": libcuda_dirs()[0]}
    module = form("linear_gelu_tanh_bf16")
    shim = f"{module}_precompile.py"
    flags = ["--gpu", names[0], "--shape", SHAPE, "--backward"]
    python(shim, *flags, **image, CUDA_VISIBLE_DEVICES="")
    # With a C compiler that always fails, a launcher that the shim missed is an error.
    script = Path(__file__).with_name("script_train_every_size.py")
    report = json.loads(python(script, SHAPE, module, **image, CC="false"))
    assert report["compiled"] == []
    assert report["missing"] == 0
    assert report["cached"] > 0
