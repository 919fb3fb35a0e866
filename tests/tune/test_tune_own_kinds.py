"""`kgen tune` on the loss and on the grouped ops."""

import pickle
from pathlib import Path

import paths
import pytest

from kgen.cases.case import parse_shape
from kgen.cases.jobs import Target, make_job, with_flags
from kgen.measure.contenders import contender, load_module, step
from kgen.measure.inputs import make_grad, make_inputs
from kgen.spec.flags import parse_command
from kgen.spec.tuning import Entry, Schedule, Tile
from kgen.tune import search, space, trial
from kgen.vendor import files, stamp

LOSS = "linear_cross_entropy"
H100, A100 = ("sm_90", 132, 232448), ("sm_80", 108, 166912)
TUNABLE = paths.PRODUCT, paths.SLICE, paths.GROUPED
FOREIGN = Schedule(Tile(32, 32, 32, 2, 2, 1, False, False))  # No module has this tile.


def training(target, shape):
    (job,) = with_flags([make_job(target, parse_shape(shape))], True, False, ())
    return job


def sizes(tile):
    return tile.m, tile.n, tile.k, tile.warps, tile.stages


def tiles_run(job):
    """The `sizes` of the tile of each product that one step launches."""
    with paths.launches(load_module(job.target.path), run=False) as launched:
        step(contender(job, job.target), make_inputs(job, seed=None), make_grad(job, seed=None))
    return [
        (*(x.value for x in shape[:3]), *map(dict(each.options).get, ("num_warps", "num_stages")))
        for each in launched
        for shape in each.arguments
        if each.kernel in TUNABLE and hasattr(shape, "persistent")
    ]


def tasks_on(gpu, command, shape, folder):
    target = trial.write_trial(parse_command(command), folder)
    module = load_module(target.path)
    paths.pretend_for_good(module, gpu)
    return trial.find_tasks(training(target, shape))


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        (LOSS, "--shape 8,8,8", "Add --backward"),
        (f"{LOSS} --no-backward", "--shape 8,8,8", "has nothing to tune"),
        (LOSS, "--shape 8,8,8 --backward --backends triton,aten", "aten cannot run"),
        ("grouped_mm", "--shape 2,8,8,8 --backends aten", "no listed backend can run"),
        ("experts", "--shape 2,8,8,8,2 --backends triton,aten", "aten cannot run"),
    ],
)
def test_mistakes_are_reported_before_the_gpu_is_missed(kgen, command, flags, message):
    Path("module.py").write_text(stamp.stamp(parse_command(command), ""))
    assert message in kgen(f"tune module.py {flags}", exit_code=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shape", "products"),
    [
        (LOSS, "24,80,48", {"24x48x80 NN", "80x48x24 TN"}),
        (f"{LOSS} --shared", "24,80,48", {"24x48x80 NN", "80x48x24 TN"}),
        ("grouped_mm", "2,32,48,64", {"2x16x48x64 NN", "2x16x64x48 NT", "2x64x48x16 TN"}),
        (
            "grouped_mm --dtype fp32 --shared",
            "2,32,48,64",
            {"2x16x48x64 NN", "2x16x64x48 NT", "2x64x48x16 TN"},
        ),
        (
            "experts",
            "2,16,24,32,2",
            {"2x16x48x32 NT", "2x16x32x24 NT"}
            | {"2x16x24x32 NN", "2x32x24x16 TN", "2x16x32x48 NN", "2x48x32x16 TN"},
        ),
    ],
    ids=["loss", "shared loss", "groups", "shared fp32 groups", "experts"],
)
def test_each_product_of_a_step_is_tuned_and_then_runs_its_winner(
    kgen, clock, command, shape, products
):
    path = Path(f"{parse_command(command).name}.py").absolute()
    clock.offered, clock.ms = [FOREIGN], lambda schedule: 0.5
    kgen(f"emit {command} -o .")
    output = kgen(f"tune {path.name} --shape {shape} --backward")
    assert output.count("1 candidates, 0 dropped") == len(products)
    kgen("check")
    spec = files.read_spec(path)
    assert {" ".join(entry.product.label.split()[:2]) for entry in spec.tuning} == products
    job = training(Target(path, spec), shape)
    assert tiles_run(job) == [sizes(FOREIGN.tile)] * len(products)
    search.verify(job)
    other = tiles_run(training(job.target, shape.replace("48", "96").replace("24", "40")))
    assert other and sizes(FOREIGN.tile) not in other


@pytest.mark.slow
def test_the_loss_is_tuned_at_the_chunks_of_the_default_scratch(tmp_path):
    """2**30 bytes hold 4096 rows of this vocabulary, which leaves a last chunk of 904."""
    tasks = tasks_on(H100, LOSS, "5000,128256,16", tmp_path)
    assert {(task.product.m, task.product.k) for task in tasks} == {
        pair for rows in (4096, 904) for pair in ((rows, 128256), (128256, rows))
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shape", "gpu"),
    [
        ("grouped_mm", "4,1000,256,256", H100),
        ("grouped_mm", "4,1003,100,75", H100),
        ("grouped_mm --dtype fp32", "4,1000,256,128", H100),
        ("experts", "4,250,128,192,2", H100),
        ("experts", "16,4,128,192,2", A100),
    ],
)
def test_grouped_candidates_are_single_blocks_and_run_as_they_are_stored(
    tmp_path, command, shape, gpu
):
    tasks = tasks_on(gpu, command, shape, tmp_path)
    assert len(tasks) == (6 if command == "experts" else 3)
    for number, task in enumerate(tasks):
        many = space.candidates(task, "full")
        assert len(many) > 20 and task.planned not in many
        for schedule in many:
            assert schedule == Schedule(schedule.tile)
            assert schedule.tile.is_one_block and not schedule.tile.transposed
            assert Entry.parse(str(task.entry(schedule))) == task.entry(schedule)
        wanted = [sizes(each.planned.tile) for each in tasks]
        for schedule in many[::10]:
            wanted[number] = sizes(schedule.tile)
            assert tiles_run(pickle.loads(pickle.dumps(task.trying(schedule)))) == wanted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shape"),
    [
        (LOSS, "72,136,80"),
        ("mlp", "72,96,80"),
        ("grouped_mm", "2,72,48,64"),
        ("experts", "2,20,24,32,1"),
    ],
)
def test_the_real_candidates_are_right(kgen, clock, command, shape):
    kgen(f"emit {command} --no-shim -o .")
    output = kgen(f"tune {command}_bf16.py --shape {shape} {'--backward' * (command == LOSS)}")
    assert output.count("3 candidates, 0 dropped") == output.count("planner stays") > 0
