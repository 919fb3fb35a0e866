"""Prints the FLOPs of a first call. The argument says what is imported first."""

import importlib
import sys

import interpreter_patch
from catalogue import LINEAR
from paths import launches
from subject import Subject
from support import ON_GPU

if not ON_GPU:
    interpreter_patch.apply()
if sys.argv[1] == "counter":
    importlib.import_module("torch.utils.flop_counter")
subject = Subject(LINEAR)
counter = importlib.import_module("torch.utils.flop_counter").FlopCounterMode(display=False)
inputs = subject.inputs()
with launches(subject.module, run=False), counter:
    subject(**inputs)
print(counter.get_total_flops())
