"""A real external delegate library. It takes node 0, and fills that node's output with 42."""

import ctypes
import subprocess

from llvmlite import binding

from litelower.plugin import c_api

ANSWER = 42.0

_MODULE = """
%Registration = type {{ ptr, ptr, ptr, ptr, ptr, i32, ptr, i32, ptr, ptr, i64 }}
@name = private constant [7 x i8] c"answer\\00"
@nodes = private constant [2 x i32] [i32 1, i32 0]
@kernel = private global %Registration {{
  ptr null, ptr null, ptr null, ptr @invoke, ptr null, i32 0, ptr @name, i32 1,
  ptr null, ptr null, i64 0 }}
@delegate = private global {{ ptr, ptr, ptr, ptr, ptr, i64, ptr }} {{
  ptr null, ptr @prepare, ptr null, ptr null, ptr null, i64 {flags}, ptr null }}

define ptr @tflite_plugin_create_delegate() {{ ret ptr @delegate }}
define void @tflite_plugin_destroy_delegate() {{ ret void }}

define private i32 @prepare(ptr %context, ptr %delegate) {{
  %slot = getelementptr i8, ptr %context, i64 {replace_nodes}
  %replace = load ptr, ptr %slot
  %status = call i32 %replace(
    ptr %context, ptr byval(%Registration) align 8 @kernel, ptr @nodes, ptr %delegate)
  ret i32 %status
}}

define private i32 @invoke(ptr %context, ptr %node) {{
start:
  %outputs_at = getelementptr i8, ptr %node, i64 {outputs}
  %outputs = load ptr, ptr %outputs_at
  %index_at = getelementptr i32, ptr %outputs, i64 1
  %index = load i32, ptr %index_at
  %tensors_at = getelementptr i8, ptr %context, i64 {tensors}
  %tensors = load ptr, ptr %tensors_at
  %data_at = getelementptr [{tensor_size} x i8], ptr %tensors, i32 %index, i64 {data}
  %bytes_at = getelementptr [{tensor_size} x i8], ptr %tensors, i32 %index, i64 {bytes}
  %data = load ptr, ptr %data_at
  %bytes = load i64, ptr %bytes_at
  br label %fill
fill:
  %done = phi i64 [0, %start], [%next, %fill]
  %element = getelementptr i8, ptr %data, i64 %done
  store float {answer}, ptr %element
  %next = add i64 %done, 4
  %more = icmp ult i64 %next, %bytes
  br i1 %more, label %fill, label %end
end:
  ret i32 0
}}
"""


def build(folder, flags):
    """The path of the library, for x86-64 Linux."""
    text = _MODULE.format(
        replace_nodes=c_api.Context.replace_nodes.offset,
        tensors=c_api.Context.tensors.offset,
        outputs=c_api.NativeNode.outputs.offset,
        tensor_size=ctypes.sizeof(c_api.NativeTensor),
        data=c_api.NativeTensor.data.offset,
        bytes=c_api.NativeTensor.bytes.offset,
        answer=ANSWER,
        flags=flags,
    )
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_default_triple()
    machine = target.create_target_machine(reloc="pic", codemodel="small")
    (folder / "answer.o").write_bytes(machine.emit_object(binding.parse_assembly(text)))
    subprocess.run(["ld.lld", "-shared", "answer.o", "-o", "libanswer.so"], cwd=folder, check=True)
    return str(folder / "libanswer.so")
