"""Prints the FLOPs of a first call. The argument says what is imported first."""

import importlib
import sys

from catalogue import LINEAR
from paths import launches
from subject import Subject

if sys.argv[1] == "counter":
    importlib.import_module("torch.utils.flop_counter")
subject = Subject(LINEAR)
counter = importlib.import_module("torch.utils.flop_counter").FlopCounterMode(display=False)
inputs = subject.inputs()
with launches(subject.module, run=False), counter:
    subject(**inputs)
print(counter.get_total_flops())
