"""The command line"""

import argparse

from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _flag_rules, _flags_that_apply

_ABOUT_THE_COMMAND = """Fills Triton's cache with every kernel that some shapes can
reach. With --gpu, no GPU is needed. A flag with a value may be repeated. For another
kind of call, run it again. Use the cache at the same path, with the same Triton and
module file."""


def _command_parser(family: _PlainFamily) -> argparse.ArgumentParser:
    facts, rules = family.facts, _flag_rules(family.facts)
    parser = argparse.ArgumentParser(description=_ABOUT_THE_COMMAND)
    add = parser.add_argument
    sizes = f"{','.join(facts.axes)}: each a number, or a range such as 1-8192"
    add("--shape", action="append", default=[], help=sizes)
    add("--cases", action="append", metavar="CSV", help="a table of shapes")
    for name in _flags_that_apply(facts):
        flag, rule = "--" + name.replace("_", "-"), rules[name]
        if rule.choices is None:
            add(flag, action="store_true", help=rule.help)
        else:
            add(flag, action="append", choices=rule.choices, help=rule.help)
    family.add_flags(parser)
    return parser
