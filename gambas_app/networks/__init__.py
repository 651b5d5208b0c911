"""Neural networks: reference PyTorch modules and their optimised kernels."""
