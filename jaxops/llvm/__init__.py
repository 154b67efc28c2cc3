"""CPU kernels that are generated in Python and compiled for the host by LLVM."""
