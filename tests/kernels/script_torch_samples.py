"""Checks torch's own samples. Importing them changes torch's settings, hence a process apart."""

import interpreter_patch
from catalogue import BADDBMM, BMM, FP32, LINEAR, MM
from subject import Subject
from support import DEVICE, ON_GPU

if not ON_GPU:
    interpreter_patch.apply()

from torch.testing._internal.common_methods_invocations import op_db

for command in MM, FP32, BMM, BADDBMM, LINEAR:
    subject = Subject(command)
    op = subject.op
    names = [op.bias, *op.operands] if op.scaled else [*op.operands, op.bias]
    info = next(info for info in op_db if info.name.removeprefix("nn.functional.") == op.name)
    for sample in info.sample_inputs(DEVICE, subject.dtype):
        arguments = sample.input, *sample.args
        result = subject(*arguments, **sample.kwargs)
        subject.check_result(result, **dict(zip(names, arguments, strict=False)), **sample.kwargs)
        print(op.name)
