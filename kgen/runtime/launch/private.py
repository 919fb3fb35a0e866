"""The private names of torch's that this file needs

They were tested with torch 2.11 to 2.13. A block's op also looks into a checkpoint's
state and into Triton's launcher, and is only slower if those have changed.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch


def _private(path: str, public: Callable | None = None) -> Any:
    """A private name of torch's or, if this torch lacks it, a slower `public` one."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        if public is not None:
            return public
    raise ImportError(
        f"{__file__} uses torch.{path}, which torch {torch.__version__} lacks. It was "
        "tested with torch 2.11 to 2.13. Install the newest kgen and run `kgen update`"
    )


# These have no public form, so a torch without one is refused here, and not in a call.
_private("autograd.forward_ad._current_level")
_private("autograd.profiler._is_profiler_enabled")
_private("Tensor._is_zerotensor")
_private("_C._are_functorch_transforms_active")
_private("_C._dispatch_isTensorSubclassLike")
_private("_C._functorch.peek_interpreter_stack")
_private("_check")

# These only save the host's time.
_is_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
_may_autocast = _private("_C._is_any_autocast_enabled", lambda: True)
_current_device = _private("_C._cuda_getDevice", torch.cuda.current_device)
_current_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)
_empty_on_gpu = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device="cuda"
    ),
)

# Without this, a checkpoint's second run only does more than it must.
_saved_tensors_hooks = _private(
    "_C._autograd._top_saved_tensors_default_hooks", lambda _: None
)
