name: Entropy control where the policy collapses
description: In a corridor of six rooms, leaving at once pays 0.2 and walking to the far end pays 1.
envs:
  Decoy: {env: ./a2c_tasks.py:Decoy}
steps: 50_000
seeds: 20
eval: {episodes: 32, deterministic: false}
base: {n_envs: 8, vectorize: dummy}
variants:
  none: {}
  constant 0.01: {ent_coef: 0.01}
  constant 0.1: {ent_coef: 0.1}
  constant 0.3: {ent_coef: 0.3}
  scheduled: {ent_coef: "cosine(0.3, 0)"}
  tuned: {ent_coef: auto}
  tuned, falling target: {ent_coef: auto, target_entropy: "linear(0.35, 0)"}
