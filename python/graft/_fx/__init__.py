"""The PyTorch frontend: FX graphs and ATen ops, as the IR."""
