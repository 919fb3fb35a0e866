"""A bias that the module was not made for"""

import functools
import os
import traceback
import warnings

import torch

from kgen.runtime.launch.ending import _Ending
from kgen.runtime.launch.plan import _Module
from kgen.runtime.torch_ops.checks import _into_own_folder


@functools.cache
def _warn_once(module: _Module, advice: str) -> None:
    """Points at the caller: the last frame that is neither kgen's nor torch's."""
    inner = __file__, module.file, torch.__path__[0] + os.sep
    files = [frame.filename for frame in traceback.extract_stack()]
    outer = (i for i, file in enumerate(files[::-1], 1) if not file.startswith(inner))
    warnings.warn(_into_own_folder(module, advice), stacklevel=next(outer, 1))


def _warn_of_slow_bias(ending: _Ending, fast_form: str, advice: str) -> None:
    """A bias of another form than the module's own is read as a full one."""
    bias, module = ending.matrices["bias"], ending.plan.module
    if ending.others["BIAS"] != "full":
        return
    if fast_form != "full" or 0 in bias.stride()[-2:]:
        warning = f"{module.function} is fast for a {fast_form} bias only"
        _warn_once(module, f"{warning}. {advice}")
