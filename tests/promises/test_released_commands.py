"""Released commands, flags and exit codes remain."""

import pytest
from as_a_user import outcome_of_command
from public_interface import flags_of_commands
from release_records import RELEASES, for_each_release, read_json, read_table


def command_lines():
    for release in RELEASES:
        for command, outcome in read_table(release / "commands.tsv"):
            renders = command.split()[1] in ("emit", "update", "adopt")
            marks = [pytest.mark.slow] if renders and outcome.startswith("exit 0") else []
            yield pytest.param(
                release, command, outcome, id=f"{release.name}-{command}", marks=marks
            )


@for_each_release()
def test_each_command_has_its_flags(release):
    now = flags_of_commands()
    for command, flags in read_json(release / "interface.json")["flags"].items():
        assert {flag: now[command].get(flag) for flag in flags} == flags, command


@pytest.mark.parametrize(("release", "command", "outcome"), list(command_lines()))
def test_a_command_line_has_its_exit_code_and_writes_its_files(release, command, outcome, tmp_path):
    now = outcome_of_command(command, release, tmp_path)
    if command.split()[1] == "adopt" and outcome.startswith("exit 0 "):
        # It writes more modules than it did, and CHANGELOG.md has the step for those of swiglu.
        assert {word for word in outcome.split() if "swiglu" not in word} <= set(now.split())
    else:
        assert now == outcome
