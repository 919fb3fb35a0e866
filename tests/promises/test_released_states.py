"""A release's quantised state dict loads into the updated layer, and means the same."""

import torch
from as_a_user import DEVICE, load
from quantised_states import IN_FEATURES, OUT_FEATURES, results_of
from release_records import for_each_stored

ONE_ROUNDING = 2**-7  # A weight times its scale may or may not be rounded to bf16.


@for_each_stored(having="layers")
def test_a_stored_state_gives_the_results_that_it_gave(stored, updated):
    module = load(updated(stored))
    records = torch.load(stored.release / "states.pt")[stored.name]
    assert list(records) == stored.recipe["layers"]
    for record in records.values():
        cls = getattr(module, record["class"])
        layer = cls(IN_FEATURES, OUT_FEATURES, device=DEVICE, dtype=torch.bfloat16)
        layer.load_state_dict(record["state"])
        torch.testing.assert_close(
            results_of(layer), record["results"], rtol=ONE_ROUNDING, atol=ONE_ROUNDING / 8
        )
