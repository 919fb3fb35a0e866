"""Trains on the CPU outside the interpreter, and prints what modules without the flag say."""

import torch
from catalogue import LINEAR, LINEAR_GELU, MM, MUL_RELU, SWIGLU
from subject import Subject

torch.manual_seed(0)
subject = Subject(f"{LINEAR_GELU} --cpu torch")
subject.check_training(**subject.inputs(requires_grad=True))

for subject in map(Subject, (MM, LINEAR, SWIGLU, MUL_RELU)):
    try:
        subject(**subject.inputs())
    except RuntimeError as refusal:
        print(refusal)
