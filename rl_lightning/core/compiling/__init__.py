"""From a function of tensors to native code, which is cached between processes."""
