"""
rejax's side of ``benchmarks.compiled``. It runs in a Python of its own, and imports nothing of this project.

Each line of input is a workload as JSON. The answer is a line with the steps that were then trained.
"""

import json
import sys
from functools import cache

import jax
import jax.numpy as jnp
import rejax
from flax import struct
from gymnax.environments import environment, spaces

PRICES = 3 + jnp.sin(jnp.arange(31) / 3)


@struct.dataclass
class ShopState(environment.EnvState):
    stock: jax.Array


class Shop(environment.Environment):
    """``benchmarks.compiled.Shop``, in JAX."""

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=30)

    def reset_env(self, key, params):
        state = ShopState(time=0, stock=jax.random.randint(key, (), 0, 5))
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        stock = jnp.minimum(state.stock + action, 10)
        sold = jnp.minimum(stock, jax.random.poisson(key, 2.0))
        profit = sold * PRICES[state.time] - action - 0.1 * (stock - sold)
        state = ShopState(time=state.time + 1, stock=stock - sold)
        return self.get_obs(state), state, profit, state.time >= params.max_steps_in_episode, {}

    def get_obs(self, state, params=None, key=None):
        return jnp.array([state.stock / 10, PRICES[state.time]])

    def action_space(self, params=None):
        return spaces.Discrete(6)

    def observation_space(self, params):
        return spaces.Box(0, 5, (2,), jnp.float32)


@cache
def trainer(env, n_envs, layers, seeds):
    """Its PPO as A2C: 5 steps, one epoch and one minibatch, with no evaluation. Several seeds are one ``vmap``."""
    algorithm = rejax.PPO.create(
        env=Shop() if env == "Shop" else env,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": layers},
        num_envs=n_envs,
        num_steps=5,
        num_epochs=1,
        num_minibatches=1,
        learning_rate=7e-4,
    )

    def train(state, updates):
        return jax.lax.fori_loop(0, updates, lambda _, state: algorithm.train_iteration(state), state)

    if seeds == 1:
        return jax.jit(train), algorithm.init_state(jax.random.PRNGKey(0))
    states = jax.vmap(algorithm.init_state)(jax.random.split(jax.random.PRNGKey(0), seeds))
    return jax.jit(jax.vmap(train, in_axes=(0, None))), states


for line in sys.stdin:
    env, n_envs, layers, seeds, steps = json.loads(line)
    train, state = trainer(env, n_envs, tuple(layers), seeds)
    updates = -(-steps // (5 * n_envs * seeds))
    jax.block_until_ready(train(state, updates))
    print(updates * 5 * n_envs * seeds, flush=True)
