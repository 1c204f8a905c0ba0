"""Gymnasium's vector environments, and the pools of ale-py and envpool, as SB3 ``VecEnv``s."""
