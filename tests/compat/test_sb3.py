"""This fails when SB3 renames an attribute or a method that ``A2CVariant`` stands in for."""

from stable_baselines3 import A2C

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.compat.sb3 import Forwarded


def test_stock_has_the_attributes_that_we_forward():
    forwarded = Forwarded.values_of(A2CVariant("MlpPolicy", "CartPole-v1"))
    assert len(forwarded) == 3 and forwarded.keys() <= vars(A2C("MlpPolicy", "CartPole-v1")).keys()


def test_stock_has_the_hooks_that_we_override():
    hooks = "_setup_model _setup_learn _setup_lr_schedule _wrap_env _excluded_save_params _update_learning_rate"
    assert all(hasattr(A2C, name) and name in vars(A2CVariant) for name in hooks.split())
