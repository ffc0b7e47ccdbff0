"""What kernels are described with: strided views of buffers, and expressions over them."""
