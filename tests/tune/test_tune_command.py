"""`kgen tune` as a user runs it."""

import pickle
from dataclasses import replace
from pathlib import Path

import paths
import pytest
import torch

from kgen.cases.case import parse_shape
from kgen.cases.jobs import Target, make_job
from kgen.measure.contenders import contender, load_module
from kgen.measure.inputs import make_inputs
from kgen.spec.flags import parse_command
from kgen.spec.tuning import BY_TORCH, Entry, Schedule, Tile
from kgen.tune import search, space, trial
from kgen.vendor import files, stamp

SMALL = Tile(16, 32, 32, 4, 3, 1, False, False)
FIRST, SECOND, THIRD, FOURTH = (Schedule(replace(SMALL, stages=n)) for n in (2, 3, 4, 5))
MM = "mm_bf16.py --shape 16,32,64"


def tuning(path="mm_bf16.py"):
    return files.read_spec(Path(path)).tuning


def schedules():
    return [entry.schedule for entry in tuning()]


def snapshot():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.fixture
def mm(kgen):
    kgen("emit mm --no-backward -o .")


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("mul_relu", "--shape 8,8", "nothing to tune"),
        ("scaled_mm --math int8", "--shape 8,8,8", "a module with --math holds no tuning"),
        ("mlp --math fp8", "", "a module with --math holds no tuning"),
        ("mm", "", "give the shapes to tune: --shape M,N,K"),
        ("mm", "--shape 2,8,8,8", "takes M,N,K"),
        ("mm", "--backends cutlass", "triton, aten, or triton,aten"),
        ("mm", "--backends ''", "triton, aten, or triton,aten"),
        ("mm --batch-invariant", "--backends triton,aten", "--batch-invariant forbids"),
        ("mm --activation relu", "--backends aten", "no listed backend can run"),
        ("mm --no-backward", "--shape 8,8,8 --backward", "without --no-backward"),
    ],
)
def test_mistakes_are_reported_before_the_gpu_is_missed(kgen, command, flags, message):
    Path("module.py").write_text(stamp.stamp(parse_command(command), ""))
    assert message in kgen(f"tune module.py {flags}", exit_code=2)


def test_an_edited_file_is_refused_at_once_and_then_a_missing_gpu(kgen, mm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("mm_bf16.py").write_text(Path("mm_bf16.py").read_text() + "# mine\n")
    assert "`kgen update --force mm_bf16.py` discards" in kgen(f"tune {MM}", exit_code=1)
    kgen("update --force")
    assert "needs a GPU" in kgen(f"tune {MM}", exit_code=1)


@pytest.mark.slow
def test_a_winner_is_written_kept_while_it_wins_and_then_removed(kgen, mm, clock):
    untuned = snapshot()
    clock.offered = [FIRST, SECOND, THIRD, FOURTH]
    clock.ms = {FIRST: 1.2, SECOND: 0.9, THIRD: 1.1, FOURTH: 0.8}.get
    output = kgen(f"tune {MM} --shape 9,32,64")
    assert "ratio 1.250" in output and "shares the entry of 16x32x64 NN" in output
    assert [(entry.rows, entry.schedule) for entry in tuning()] == [(range(1, 17), FOURTH)]
    kgen("check")

    clock.offered = [SECOND]
    assert "Unchanged" in kgen(f"tune {MM}")
    clock.ms = lambda schedule: 0.995
    assert "Removed: gpu=interpreter" in kgen(f"tune {MM}")
    assert snapshot() == untuned


def test_a_gain_within_the_scatter_of_the_rounds_does_not_win():
    steady = search.judge(FIRST, ([103, 104, 103, 102] * 2, [100] * 8))
    scattered = search.judge(FIRST, ([95, 111, 98, 108] * 2, [100] * 8))
    assert steady.ratio == scattered.ratio == pytest.approx(1.03)
    assert steady.wins and not scattered.wins


@pytest.mark.slow
def test_torch_takes_a_shape_only_if_listed_and_clearly_fastest(kgen, mm, clock):
    clock.offered, times = [FIRST], {FIRST: 0.9, BY_TORCH: 0.897}
    clock.ms = times.get
    kgen(f"tune {MM} --backends triton,aten")
    assert schedules() == [FIRST]
    times[BY_TORCH] = 0.5
    kgen(f"tune {MM} --backends triton,aten")
    assert schedules() == [BY_TORCH] and "_by_torch" in Path("mm_bf16.py").read_text()
    kgen(f"tune {MM}")
    assert schedules() == [FIRST]
    times[BY_TORCH] = 2
    kgen(f"tune {MM} --backends aten")
    assert schedules() == [BY_TORCH]


def test_a_shape_that_aten_alone_cannot_run_is_an_error(kgen, mm, clock, monkeypatch):
    def no_kernel(*args, **keywords):
        raise RuntimeError("no kernel")

    before = snapshot()
    monkeypatch.setattr(torch, "mm", no_kernel)
    assert "No backend in --backends can run it" in kgen(f"tune {MM} --backends aten", exit_code=1)
    assert snapshot() == before


def sabotage(monkeypatch, spoil):
    """Passes each result of a trial through `spoil(result, schedules)`."""
    real = trial.Trial.function

    def function(self, module):
        call, tried = real(self, module), [entry.schedule for entry in self.entries]
        return lambda **arguments: spoil(call(**arguments), tried)

    monkeypatch.setattr(trial.Trial, "function", function)


@pytest.mark.slow
def test_broken_candidates_are_dropped_and_counted(kgen, mm, clock, monkeypatch):
    sliced = replace(THIRD, slices=2)  # Right as timed, but not for an M that needs no slices.
    errors = {FIRST: "CompilationError: no", SECOND: "OutOfResources: shared memory"}
    clock.offered = [FIRST, SECOND, THIRD, sliced, FOURTH]
    clock.ms = lambda schedule: 0.9 if schedule == FOURTH else 0.5
    clock.errors = lambda jobs: {
        job: errors.get(entry.schedule) for job in jobs for entry in job.target.entries
    }
    sabotage(monkeypatch, lambda result, tried: result + (THIRD in tried))
    output = kgen(f"tune {MM}")
    for text in ("5 candidates, 4 dropped", "1 failed to compile", "1 did not fit", "2 gave a wr"):
        assert text in output
    assert schedules() == [FOURTH]


@pytest.mark.slow
def test_a_product_that_fails_keeps_its_entry_and_the_rest_are_tuned(kgen, mm, clock, monkeypatch):
    clock.offered, clock.ms = [FIRST], lambda schedule: 0.5
    kgen(f"tune {MM}")
    sabotage(monkeypatch, lambda result, tried: result + (len(result) == 16))
    assert "16x32x64 NN half staged=4: FAILED" in kgen(f"tune {MM} --shape 32,32,64", exit_code=1)
    assert [entry.product.m for entry in tuning()] == [16, 32]


def test_ctrl_c_leaves_the_old_files_whole(kgen, mm, clock):
    def interrupt_the_second_shape(schedule):
        if next(captures) > 3:
            raise KeyboardInterrupt
        return 0.5

    before, captures = snapshot(), iter(range(100))
    clock.offered, clock.ms = [FIRST], interrupt_the_second_shape
    output = kgen(f"tune {MM} --shape 32,32,64", exit_code=1)
    assert "wins" in output and "Aborted" in output and snapshot() == before


@pytest.mark.slow
def test_a_batch_invariant_module_takes_only_the_planners_bits(kgen, clock, monkeypatch):
    def nudge(result, tried):
        if FIRST in tried:  # The last bit of the smallest value: well within the error bound.
            result.view(torch.int16).view(-1)[result.abs().argmin()] += 1
        return result

    kgen("emit mm --batch-invariant --no-backward -o .")
    clock.offered, clock.ms = [FIRST, SECOND], {FIRST: 0.5, SECOND: 0.9}.get
    sabotage(monkeypatch, nudge)
    assert "1 gave other bits" in kgen("tune mm_bf16.py --shape 16,32,32")
    assert schedules() == [SECOND]


@pytest.mark.slow
def test_backward_tunes_each_product_of_a_training_step(kgen, clock):
    kgen("emit mm -o .")
    clock.offered, clock.ms = [FIRST], lambda schedule: 0.5
    kgen("tune mm_bf16.py --shape 16,32,48 --backward")
    labels = {entry.product.label.partition(" half")[0] for entry in tuning()}
    assert labels == {"16x32x48 NN", "16x48x32 NT", "48x32x16 TN"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shape", "gpu"),
    [
        ("mm", "1368,896,2304", ("sm_90", 132, 232448)),
        ("mm --batch-invariant", "1,8,8", ("gfx942", 304, 65536)),
        ("baddbmm --bias full", "3,200,1000,4096", ("sm_90", 132, 232448)),
        ("mm --dtype fp32", "512,512,512", ("sm_90", 132, 232448)),
        ("mm --dtype fp32 --batch-invariant", "16,512,4096", ("sm_80", 108, 166912)),
    ],
)
def test_each_candidate_is_new_and_runs_as_it_is_stored(tmp_path, command, shape, gpu):
    target = trial.write_trial(parse_command(f"{command} --no-backward"), tmp_path)
    module = load_module(target.path)
    paths.pretend_for_good(module, gpu)
    (task,) = trial.find_tasks(make_job(target, parse_shape(shape)))
    few, many = (space.candidates(task, name) for name in ("default", "full"))
    assert 8 <= len(few) <= 20 and len(many) == len(set(many)) and set(few) <= set(many)
    assert task.planned not in many
    inputs = make_inputs(task.job, seed=None)
    for schedule in many:
        job = pickle.loads(pickle.dumps(task.trying(schedule)))  # As a worker gets it.
        assert Entry.parse(str(task.entry(schedule))) == task.entry(schedule)
        with paths.schedules_chosen(module) as chosen, paths.launches(module, run=False):
            contender(job, job.target)(inputs)
        assert [trial._stored(each) for each in chosen] == [schedule]
    tiles = {schedule.tile for schedule in many} - set(task.tiles)
    assert all(t.m * t.n * task.product.staged < gpu[2] for t in tiles if t.transposed)
    if "fp32" in command:
        assert all(tile.is_one_block and not tile.transposed for tile in tiles)
    elif gpu[0] == "sm_90":
        assert {tile.transposed for tile in tiles if not tile.is_one_block} == {False, True}
    if "fp32 --batch-invariant" in command:
        assert {(schedule.tile.k, schedule.slices) for schedule in many} == {(32, 1)}


@pytest.mark.slow
def test_odd_and_swapped_candidates_are_right_and_a_shared_module_runs_the_winner(kgen, clock):
    odd = Schedule(Tile(64, 48, 32, 4, 3, 1, True, False))
    swapped = Schedule(Tile(80, 64, 32, 4, 3, 1, True, False, transposed=True), slices=2)
    clock.offered, clock.ms = [odd, swapped], {odd: 0.9, swapped: 0.8}.get
    kgen("emit mm --shared --no-backward -o .")
    assert "2 candidates, 0 dropped" in kgen("tune mm_bf16.py --shape 72,64,128")
    kgen("check")
    path = Path("mm_bf16.py").absolute()
    spec, module = files.read_spec(path), load_module(path)
    assert spec.shared and schedules() == [swapped]
    with paths.schedules_chosen(module) as chosen:
        search.verify(make_job(Target(path, spec), parse_shape("72,64,128")))
    assert {trial._stored(each) for each in chosen} == {swapped}


def tunes_and_then_is_right(kgen, monkeypatch, shape):
    monkeypatch.setattr(search.Duel, "wins", True)  # So that an entry is written on any clock.
    kgen("emit linear --no-backward -o .")
    output = kgen(f"tune linear_bf16.py --shape {shape}")
    assert "wrong result" not in output and len(tuning("linear_bf16.py")) == 1
    kgen("check")
    path = Path("linear_bf16.py").absolute()
    search.verify(make_job(Target(path, files.read_spec(path)), parse_shape(shape)))


@pytest.mark.slow
def test_in_the_interpreter(kgen, clock, monkeypatch):
    tunes_and_then_is_right(kgen, monkeypatch, "40,64,256")


@pytest.mark.gpu
def test_on_a_gpu(kgen, monkeypatch):
    monkeypatch.setitem(space.SPACES, "default", (3, 2))
    tunes_and_then_is_right(kgen, monkeypatch, "200,1024,2048")
