"""A scanned script runs as it would alone, and however it ends, nothing is lost."""

import os
import pty
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

PRODUCT = "import torch\ntorch.ones(2, 3) @ torch.ones(3, 4)\n"
TABLE = "op,batch,m,n,k,layout,dtype,bias,grads,count,flops\nmm,,2,4,3,NN,fp32,none,none,1,48\n"
SCAN = [sys.executable, "-m", "kgen", "scan", "-o", "cases.csv"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
CASES, SCRIPT = Path("cases.csv"), Path("script.py")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def alone_and_scanned(source, *args, path=SCRIPT):
    path.write_text(source)
    commands = ([*start, path, *args] for start in ([sys.executable], SCAN))
    return [subprocess.run(command, input="typed", **PIPES) for command in commands]


def test_the_script_sees_what_python_would_give_it(monkeypatch):
    for folder in ("app", "site"):
        Path(folder).mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.customised = 'yes'")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["site", *sys.path]))
    source = "import sys\nprint(__name__, __file__, sys.argv, sys.path, input(), sys.customised)\n"
    source += "print('torch' in sys.modules, 'click' in sys.modules)"
    args = "-o", "other.csv", "--help", "--", "a b"
    alone, scanned = alone_and_scanned(source, *args, path=Path("app/main.py"))
    assert "typed yes" in alone.stdout and "'--help', '--', 'a b']" in alone.stdout
    assert scanned.stdout.startswith(alone.stdout) and not scanned.stderr


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("import os, sys; os.chdir('/'); sys.exit(3)", 3),
        ("torch.nn.Linear(2, 2)(torch.ones(3, 3))", 1),
        ("import os; os.kill(os.getpid(), 9)", 137),
    ],
    ids=["exit elsewhere", "error in a product", "killed"],
)
def test_any_ending_keeps_the_rows_the_exit_code_and_the_traceback(ending, code):
    alone, scanned = alone_and_scanned(PRODUCT + ending)
    assert scanned.returncode == code
    assert scanned.stderr == alone.stderr or sys.version_info < (3, 11)
    assert "kgen emit mm --dtype fp32" in scanned.stdout and CASES.read_text() == TABLE


def test_a_syntax_error_is_shown_as_python_shows_it():
    alone, scanned = alone_and_scanned("def broken(:")
    assert (scanned.returncode, scanned.stderr) == (1, alone.stderr)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda x: x.name)
def test_a_signal_to_the_scan_stops_the_script_and_keeps_the_rows(number):
    SCRIPT.write_text(PRODUCT + "import time\nprint('ready', flush=True)\ntime.sleep(60)")
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen(
        [*SCAN, SCRIPT], start_new_session=True, preexec_fn=heed, **PIPES
    ) as scan:
        scan.stdout.readline()
        scan.send_signal(number)
        printed, errors = scan.communicate(timeout=30)
    assert scan.returncode == 128 + number
    assert ("KeyboardInterrupt" in errors) == (number == signal.SIGINT)
    assert "kgen emit mm" in printed and CASES.read_text() == TABLE


def test_ctrl_c_reaches_the_script_once():
    SCRIPT.write_text(
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
        "print('ready', flush=True)\n"
        "senders = [signal.sigwaitinfo([signal.SIGINT]).si_pid]\n"
        "print('got', senders, signal.sigtimedwait([signal.SIGINT], 1))"
    )
    keyboard, terminal = pty.openpty()
    take_terminal = "import os, sys; open(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
    command = [sys.executable, "-c", take_terminal, os.ttyname(terminal), *SCAN, SCRIPT]
    with subprocess.Popen(command, start_new_session=True, **PIPES) as scan:
        scan.stdout.readline()
        os.write(keyboard, b"\x03")
        printed, _ = scan.communicate(timeout=30)
    os.close(keyboard)
    os.close(terminal)
    assert scan.returncode == 0 and "got [0] None" in printed  # 0 is the terminal.


@pytest.mark.slow
def test_a_process_that_the_script_starts_is_scanned_too(kgen):
    Path("worker.py").write_text(f"import importlib.util as x\nx.find_spec('torch')\n{PRODUCT}")
    SCRIPT.write_text("import subprocess, sys\nsubprocess.run([sys.executable, 'worker.py'])")
    kgen("scan -o cases.csv script.py")
    assert CASES.read_text() == TABLE


@pytest.mark.parametrize(
    ("source", "message"),
    [("", "No matrix products were seen"), (PRODUCT.replace("2, 3", "0, 3"), "a size is 0")],
    ids=["none", "none served"],
)
def test_with_no_rows_an_earlier_file_stays(kgen, snapshot, source, message):
    SCRIPT.write_text(source)
    CASES.write_text(TABLE)
    before = snapshot()
    printed = kgen("scan -o cases.csv script.py")
    assert message in printed and "cases.csv was not touched" in printed
    assert snapshot() == before


def test_a_write_that_fails_still_shows_the_rows(kgen):
    SCRIPT.write_text(PRODUCT + "import os; os.mkdir('cases.csv')")
    printed = kgen("scan -o cases.csv script.py", exit_code=1)
    assert "cases.csv: Is a directory" in printed and "kgen emit mm" in printed


@pytest.mark.parametrize("earlier", ["", f"\ufeff{TABLE}mm,,1,1,1\r\n"], ids=["empty", "scanned"])
def test_an_earlier_scan_is_replaced(kgen, earlier):
    SCRIPT.write_text(PRODUCT)
    CASES.write_text(earlier, "utf-8")
    kgen("scan -o cases.csv script.py")
    assert CASES.read_text() == TABLE


def test_what_the_script_wrote_there_is_kept(kgen):
    SCRIPT.write_text(PRODUCT + "open('cases.csv', 'w').write('loss\\n0.5\\n')")
    printed = kgen("scan -o cases.csv script.py", exit_code=1)
    assert "cases.csv changed" in printed and "kgen emit mm" in printed
    assert CASES.read_text() == "loss\n0.5\n"


def test_a_long_table_is_cut_on_the_screen_alone(kgen):
    SCRIPT.write_text("import torch\nfor m in range(1, 51): torch.ones(m, 3) @ torch.ones(3, 4)")
    assert "4.3%  in 10 more" in kgen("scan -o cases.csv script.py")
    assert len(CASES.read_text().splitlines()) == 51


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o script script", "would overwrite"),
        ("-o link.csv script", "would overwrite"),
        ("-o train.py script", "would overwrite"),
        ("-o data.csv script ./data.csv", "would overwrite"),
        ("-o data.csv script --data=data.csv", "would overwrite"),
        ("-o data.csv script", "is not a table that `kgen scan` wrote"),
        ("-o new.csv script --log=new.csv", "would overwrite"),
        ("-o scanned.csv script inputs=[data.csv,scanned.csv]", "would overwrite"),
        ("-o gone/cases.csv script", "there is no folder"),
        ("-o . script", "is a directory"),
        ("-o pipe script", "not a plain file"),
        ("gone.py", "does not exist"),
        ("", "Missing argument"),
    ],
)
def test_a_mistake_is_refused_before_the_script_runs(kgen, snapshot, words, message):
    for name in ("script", "train.py", "data.csv"):
        Path(name).write_text("open('ran', 'w')")
    Path("scanned.csv").write_text(TABLE)
    Path("link.csv").symlink_to("script")
    os.mkfifo("pipe")
    before = snapshot()
    assert message in kgen(f"scan {words}", exit_code=2)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("kgen.measure.machine.find_spec", None, "scanning needs torch. In a clone"),
        ("importlib.metadata.version", "2.8.0+cpu", "torch 2.11 or later, and this is 2.8.0"),
    ],
)
def test_a_missing_or_old_torch_is_named(kgen, name, answer, message):
    SCRIPT.write_text("")
    with mock.patch(name, return_value=answer):
        assert message in kgen("scan script.py", exit_code=1)
