"""Models written by LiteRT's generated code alone, for fields that our Builder never sets."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as generated

import litelower

WEIGHTS = np.arange(8, dtype=np.float32).reshape(2, 4)


def unpack(content):
    return generated.ModelT.InitFromPackedBuf(content, 0)


def pack(root):
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def adder():
    """Tensor 0 is the input, 1 the weights and 2 their sum."""
    b = litelower.Builder()
    inputs = [b.input([2, 4], name="x"), b.constant(WEIGHTS, name="w")]
    b.node("ADD", inputs, [b.output([2, 4], name="y")], "AddOptions")
    b.signature("add")
    return unpack(b.build())


def external_adder(name="weights.bin", offset=64, **fields):
    root = adder()
    weights = root.subgraphs[0].tensors[1]
    root.buffers[weights.buffer].data = None
    weights.buffer, weights.externalBuffer = 0, 2**31
    root.externalBufferGroups = [generated.ExternalBufferGroupT(name=name)]
    fields = {"id": 2**31, "length": WEIGHTS.nbytes, "packing": "unpacked"} | fields
    root.externalBuffers = [generated.ExternalBufferT(offset=offset, **fields)]
    return root


def save_external(folder, root=None, offset=64):
    (folder / "weights.bin").write_bytes(b"\xff" * offset + WEIGHTS.tobytes())
    (path := folder / "model.tflite").write_bytes(pack(root or external_adder(offset=offset)))
    return path


def pack_with_newer_field(root, table):
    """As a later schema would, in which each `table` has one more field that is set."""
    start = getattr(generated, table + "Start")

    def newer_start(builder):
        start(builder)
        builder.current_vtable.append(0)
        builder.PrependInt32Slot(len(builder.current_vtable) - 1, 7, 0)

    setattr(generated, table + "Start", newer_start)
    try:
        return pack(root)
    finally:
        setattr(generated, table + "Start", start)
