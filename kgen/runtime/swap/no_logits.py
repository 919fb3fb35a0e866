"""What a call returns in place of the logits that it never made"""

from collections.abc import Iterator
from typing import Any

_NO_LOGITS_CURE = (
    "This call has no logits, since its loss was fused. To keep them, use "
    "swap(model, loss=False), or pass skip_logits=False to this call. "
    'For metrics in evaluation, it is enough to leave out loss="always".'
)


class _NoLogitsError(RuntimeError, AttributeError):
    """An AttributeError too, since trainers look over outputs with hasattr."""


class _Explained(type):
    """A library that refuses an object by its type prints that type."""

    def __repr__(cls) -> str:
        return _NO_LOGITS_CURE


class _NoLogits(metaclass=_Explained):
    def __init__(self, *_: Any) -> None:  # DataParallel builds one from its replicas'.
        pass

    def __repr__(self) -> str:
        return "<no logits: the loss was fused>"

    def __iter__(self) -> Iterator:
        yield self.refuse()

    @classmethod
    def refuse(cls, *_: Any, **__: Any) -> Any:
        raise _NoLogitsError(_NO_LOGITS_CURE)

    # Python finds an operator on the class alone, and never through __getattr__.
    __getattr__ = __torch_function__ = __array__ = __len__ = __bool__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = refuse
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __abs__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = __setitem__ = refuse


_NO_LOGITS = _NoLogits()
