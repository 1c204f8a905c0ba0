"""The engines that run any policy, through torch."""
