"""What a checkpoint's second run does not need"""

import inspect
from collections.abc import Callable

from kgen.runtime.launch.private import _saved_tensors_hooks


def _ends_a_second_run(count_saved: Callable[[], int]) -> bool:
    """Whether this op is the last that a checkpoint runs again.

    torch stops that run as soon as the op has saved its tensors, so nothing reads
    its result.
    """
    hooks = _saved_tensors_hooks(True)
    if not hooks or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return False
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    try:
        frame, run = (
            cells["target_frame_ref"].cell_contents(),
            cells["gid"].cell_contents,
        )
        left = len(frame.weak_holders) - frame.recomp_counter[run]
        return frame.early_stop and left == count_saved()
    except (AttributeError, KeyError):  # It is the first run, or torch has other names.
        return False
