"""The part that travels. It needs only NumPy, PyTorch, nvcc and what is packed with it."""
