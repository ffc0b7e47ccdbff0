"""Models with TFLite metadata about their outputs."""

import flatbuffers
import numpy as np


def describe_outputs(b, *outputs):
    """Each output is a name, or a name with its box's order, kind and whether it is in pixels."""
    out = flatbuffers.Builder()

    def table(**fields):
        out.StartObject(8)
        for name, value in fields.items():
            add = out.PrependUint8Slot if name[0] == "b" else out.PrependUOffsetTRelativeSlot
            add(int(name[1:]), value, 0)
        return out.EndObject()

    def tables(entries):
        out.StartVector(4, len(entries), 4)
        for entry in reversed(entries):
            out.PrependUOffsetTRelative(entry)
        return out.EndVector()

    def tensor(name, order=None, kind=0, is_in_pixels=False):
        if order is None:
            return table(o0=out.CreateString(name))
        box = table(o0=out.CreateNumpyVector(np.uint32(order)), b1=kind, b2=int(is_in_pixels))
        return table(o0=out.CreateString(name), o3=table(b0=3, o1=box))

    described = [tensor(*([each] if isinstance(each, str) else each)) for each in outputs]
    out.Finish(table(o3=tables([table(o3=tables(described))])), b"M001")
    b.model.metadata["TFLITE_METADATA"] = np.frombuffer(out.Output(), np.uint8)
