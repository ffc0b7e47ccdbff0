"""Why nothing here has a kernel for a custom operator, and what to do about it."""

from __future__ import annotations

import re

from litelower_lowering.analysis.accelerators import accelerator_of
from litelower_lowering.ir.steps import Step
from litelower_models.format import schema

_DEFINE = "define {op} with litelower.custom.operator (--plugin loads it)"
_OUTSIDE = "do that step in your own code, and convert the model without it"
# TensorFlow's operators, and the change to the source model after which it converts without Flex.
_FLEX_CURES = {
    r"TensorList.*|EmptyTensorList|TensorArray.*": (
        "such lists come from a loop, as in an LSTM or a GRU, whose sizes were left open: convert "
        "again with every input size fixed, the batch too (`litelower convert --input-shape`, or "
        "keras.Input(batch_shape=...)), or give the layer unroll=True"
    ),
    r"Erfc?": (
        "if it is part of a GELU, write that as tf.nn.gelu, which becomes the builtin GELU; "
        "otherwise tf.tanh(1.12838 * x + 0.10091 * x**3) is within 4e-4 of erf(x)"
    ),
    r".*Grad(ient.*)?|.*Backprop.*|(Resource)?Apply.*|(Save|Restore)(V2|Slices?)?": (
        "it serves training or checkpoints: convert only the signature that infers"
    ),
    r".*String.*|.*Regex.*|Parse.*Example.*|Decode.*|Encode.*|ReadFile|Sentencepiece.*": (
        f"it parses text or files: {_OUTSIDE}"
    ),
    r"Conv[23]D|DepthwiseConv2dNative|BiasAdd|(Max|Avg)Pool|FusedBatchNorm.*|(Batch)?MatMul.*": (
        "the builtin needs float32, channels last and a known number of channels: change the "
        "layer to that, with no mixed-precision policy, and convert again"
    ),
    r"CombinedNonMaxSuppression": (
        "use tf.image.non_max_suppression_padded for each class, which has a builtin, or "
        + _OUTSIDE
    ),
    r"I?RFFT[23]?D?|I?FFT[23]?D?": (
        "only tf.signal.rfft and rfft2d have a builtin, for a constant length that is a power of "
        "two; write any other transform as a product with a constant DFT matrix"
    ),
    r"Roll": "write it as a tf.concat of two slices",
    r"ExtractImagePatches": "write it as a convolution with a one-hot filter",
    r"Softsign": "write it as x / (1 + tf.abs(x))",
    r"Sinh|Cosh|Expm1": "write it with tf.exp",
    r"Atan": "write it as tf.atan2(x, tf.ones_like(x))",
    r"Asin|Acos": "write it with tf.atan2 and tf.sqrt(1 - x * x)",
    r"IsNan": "write it as tf.not_equal(x, x)",
    r"Assert|Print(V2)?|CheckNumerics": "remove that check or print from the model",
}
_HOMES = {
    "Signal": "TFLite Micro, whose signal library has it",
    "MTKEXT_": "MediaTek's NeuroPilot runtime",
}
_BUILTIN_NAMES = {"REALDIV": "DIV", "SIGMOID": "LOGISTIC", "CONCAT": "CONCATENATION"}


def missing_kernel(step: Step) -> str:
    """What a custom node is, given that LiteRT lacks it."""
    if accelerator := accelerator_of(step.node):
        return (
            f"the model was compiled for {accelerator.name}: this node holds a program that only "
            "that hardware runs"
        )
    if step.name.startswith("Flex"):
        return (
            f"it is TensorFlow's own {step.name.removeprefix('Flex')}, which only a runtime with "
            "the Flex delegate (SELECT_TF_OPS) has"
        )
    return f"LiteRT has no kernel for the custom operator {step.name}"


def fix_for(step: Step) -> str | None:
    if not step.node.is_custom or step.definition is not None:
        return None
    if accelerator := accelerator_of(step.node):
        return (
            f"{accelerator.how_to_run}; for a CPU, use the file that was given to "
            f"{accelerator.compiler}"
        )
    define = _DEFINE.format(op=step.name)
    if not step.name.startswith("Flex"):
        homes = (home for prefix, home in _HOMES.items() if step.name.startswith(prefix))
        return f"{define}, or run the model with {next(homes, 'the library that it was made for')}"
    cure = _flex_cure(step)
    # A definition takes and gives arrays, which lists and resources are not.
    is_opaque = any(v.type in ("variant", "resource") for v in (*step.operands, *step.outputs))
    return cure if is_opaque else f"{cure}. To run this file as it is, {define}"


def _flex_cure(step: Step) -> str:
    name = step.name.removeprefix("Flex")
    for pattern, cure in _FLEX_CURES.items():
        if re.fullmatch(pattern, name):
            return cure
    builtins = {op.replace("_", ""): op for op in schema.enum_names("BuiltinOperator").values()}
    plain = re.sub(r"V\d$", "", name).upper()
    if builtin := (builtins | _BUILTIN_NAMES).get(plain):
        given = ", ".join(dict.fromkeys(f"{v.type} of rank {v.rank}" for v in step.operands))
        return (
            f"the converter did not use the builtin {builtin} for these inputs ({given}): cast "
            "them to float32 or int32, keep their rank to 4, and convert again with "
            "TFLITE_BUILTINS among the supported operators"
        )
    return f"no builtin does this: write it with other operators, or {_OUTSIDE}"
