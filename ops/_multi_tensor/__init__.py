"""What any merged optimizer needs: lists of tensors, their way to a kernel, the norm, shards."""
