"""Operators that hold a program which a vendor's compiler made for an accelerator."""

from __future__ import annotations

from typing import NamedTuple

from litelower_models.graph import Node


class Accelerator(NamedTuple):
    name: str
    compiler: str
    how_to_run: str


def _through(library: str) -> str:
    return (
        "on a machine that has one, pass "
        f'experimental_delegates=[load_delegate("{library}")] to Interpreter'
    )


_BY_OPERATOR = {
    "edgetpu-custom-op": Accelerator(
        "a Coral Edge TPU", "edgetpu_compiler", _through("libedgetpu.so.1")
    ),
    "ethos-u": Accelerator(
        "an Arm Ethos-U",
        "Vela",
        "run it on the board, with TFLite Micro (AddEthosU) or the vendor's Ethos-U delegate",
    ),
    "NeutronGraph": Accelerator(
        "an NXP Neutron NPU", "neutron-converter", _through("libneutron_delegate.so")
    ),
    "vsi-npu": Accelerator(
        "a VeriSilicon NPU", "the vendor's compiler", _through("libvx_delegate.so")
    ),
    "DISPATCH_OP": Accelerator(
        "an NPU",
        "LiteRT's ahead-of-time compiler",
        "run it on that device, with LiteRT's own CompiledModel, the NPU accelerator and the "
        "vendor's dispatch library",
    ),
}


def accelerator_of(node: Node) -> Accelerator | None:
    return _BY_OPERATOR.get(node.op) if node.is_custom else None
