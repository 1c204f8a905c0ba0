"""Seeding an envpool pool again, which envpool offers no way to do."""

from typing import Any


def reseeded(pool: Any, seed: int) -> Any:
    """A new pool with the same settings. Those for rendering are private attributes, outside its ``spec``."""
    new = type(pool)(type(pool.spec)(pool.spec.config._replace(seed=seed, env_seed=[])))
    vars(new).update({name: value for name, value in vars(pool).items() if name.startswith("_render")})
    return new
