"""Looking a product up in the module's tuning"""

from collections.abc import Sequence

from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.product import _Product
from kgen.runtime.planner.problems import _Schedule
from kgen.runtime.planner.tuned import _Tuned, _tuned_row, _tuned_schedule


def _table_in_use(own: Sequence[_Tuned]) -> Sequence[_Tuned]:
    return own if _machine.tuned is None else _machine.tuned


def _look_up(table: Sequence[_Tuned], product: _Product) -> _Schedule | None:
    return _tuned_schedule(_table_in_use(table), product.problem, product.layout)


def _goes_to_torch(table: Sequence[_Tuned], product: _Product) -> bool:
    """Whether torch's own product was timed as the fastest. It mixes no dtypes."""
    row = _tuned_row(_table_in_use(table), product.problem, product.layout)
    tensors = product.a.view, *product.ends.values()
    dtypes = {x.dtype for x in tensors if x is not None}
    return row is not None and not row.tile and len(dtypes) == 1
