"""After `kgen update`, stored tuning serves the calls that it served, and no others."""

from as_a_user import load
from release_records import for_each_stored
from tuned_calls import served, tiles_in


@for_each_stored(having="tuned")
def test_each_product_runs_as_it_did(stored, updated):
    module, tuned = load(updated(stored)), stored.recipe["tuned"]
    changed = [
        f"{gpu}: {call}\n  was: {was}\n  now: {now}"
        for gpu, call, was in stored.rows("calls.tsv")
        if (now := served(module, tuned, gpu, call)) != was
    ]
    assert not changed, "\n".join(changed)


@for_each_stored(having="tuned")
def test_the_record_reaches_each_stored_tile_and_the_planner(stored):
    outcomes = " ".join(outcome for _, _, outcome in stored.rows("calls.tsv"))
    tiles = [f"{m}x{n}x{k} warps={warps}" for m, n, k, warps in tiles_in(stored.recipe["tuned"])]
    assert [each for each in [*tiles, "planner"] if each not in outcomes] == []
