"""Episodes as moving pictures: in a file, in a window, or in TensorBoard."""
