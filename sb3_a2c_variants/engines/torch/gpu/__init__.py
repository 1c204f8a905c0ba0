"""What the torch engines do differently on a GPU, where the cost is in transfers and in launching kernels."""
