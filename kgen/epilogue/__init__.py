"""From one line of arithmetic to Triton code for its value and its gradients."""

from kgen.epilogue.derive import Epilogue, derive_epilogue
from kgen.epilogue.inputs import Input
from kgen.epilogue.language import LANGUAGE

__all__ = ["LANGUAGE", "Epilogue", "Input", "derive_epilogue"]
