"""What a call allocates, and what it keeps for backward."""

import gc
import weakref

import pytest
import torch
from catalogue import COLUMN, FULL, LINEAR, LINEAR_GELU, MM, ROW, SWIGLU, TRAINABLE
from subject import Subject


def bytes_saved(function, inputs):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(**inputs)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("command", TRAINABLE)
def test_no_more_is_saved_than_torch_saves(command):
    subject = Subject(command)
    inputs = subject.inputs()
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    for training in [list(tensors), *([name] for name in tensors)]:
        for name, tensor in tensors.items():
            tensor.requires_grad_(name in training)
        assert bytes_saved(subject, inputs) <= bytes_saved(subject.by_torch, inputs), training


@pytest.mark.parametrize("command", [MM, LINEAR, LINEAR_GELU])
def test_input_of_a_frozen_weight_is_freed(command):
    subject = Subject(command)
    inputs = subject.inputs()
    inputs["input"] = inputs["input"].requires_grad_().clone()
    memory = weakref.ref(inputs["input"].untyped_storage())
    result = subject(**inputs)
    del inputs
    gc.collect()  # The interpreter leaves cycles.
    assert result.requires_grad
    assert memory() is None


def bytes_allocated(subject, inputs):
    subject(**inputs)
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    result = subject(**inputs)
    return result, torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before


@pytest.mark.gpu
@pytest.mark.parametrize("command", [MM, ROW, COLUMN, FULL, LINEAR_GELU, SWIGLU])
def test_large_call_allocates_only_its_result(command):
    subject = Subject(command)
    inputs = subject.inputs(4096, 4096, 1024)
    result, allocated = bytes_allocated(subject, inputs)
    assert allocated == result.nbytes
    subject.check_result(result, **inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("command", [LINEAR_GELU, SWIGLU])
def test_parameters_under_no_grad_cost_no_intermediate(command):
    subject = Subject(command)
    inputs = subject.inputs(4096, 4096, 1024, requires_grad=True)
    with torch.no_grad():
        result, allocated = bytes_allocated(subject, inputs)
    assert allocated == result.nbytes
