"""Write LLVM IR: vectors, loops, addresses and elementary functions."""
