"""Calls these commands' modules in Triton's own interpreter, and prints how each call went."""

import sys

import torch
from catalogue import FP32
from subject import Subject

torch.set_num_threads(1)
torch.manual_seed(0)
for command in sys.argv[1:]:
    subject = Subject(command)
    # A larger fp32 product goes through bf16 planes.
    inputs = subject.inputs(*(256, 256, 256) if command == FP32 else (), requires_grad=True)
    for _ in range(2):  # A refusal must not leave a plan behind that the next call takes.
        try:
            subject.check_training(**inputs)
        except RuntimeError as refusal:
            print("refused" if "--cpu torch" in str(refusal) else repr(refusal))
        except AssertionError as error:
            print(f"{command}: {error}")
        else:
            print("right")
