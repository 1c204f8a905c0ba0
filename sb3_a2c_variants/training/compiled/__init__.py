"""
The trainer's own kernels, composed around a compiled environment so that no step returns to Python.

``rollout.py`` plays whole rollouts for the ``Collector``. ``updates.py`` also learns from them, where the ``Learner``'s
rule is made of kernels. ``evaluation.py`` scores a policy. Each steps aside for whatever it could not honour.
"""
