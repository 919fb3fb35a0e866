"""Runs the kernels on the GPU if there is one, and in Triton's interpreter if there is not."""

import interpreter_patch
import pytest
import torch

pytest.register_assert_rewrite("paths", "subject", "support")
torch.set_num_threads(1)  # The workers already fill the cores.
# On some CPUs oneDNN pads an odd K in a way that turns a bf16 product's inf into NaN.
torch.backends.mkldnn.enabled = False

if not torch.cuda.is_available():
    interpreter_patch.apply()


def pytest_configure(config):
    # The interpreter computes with NumPy, which warns where a GPU gives inf or NaN in silence.
    config.addinivalue_line("filterwarnings", "ignore:.* encountered in :RuntimeWarning")


@pytest.fixture(autouse=True)
def same_inputs_on_every_run():
    torch.manual_seed(0)
