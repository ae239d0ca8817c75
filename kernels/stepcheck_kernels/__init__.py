"""GPU kernels and their plain torch twins. They know tensors, not requests."""
