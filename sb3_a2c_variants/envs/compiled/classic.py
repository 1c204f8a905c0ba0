"""Gymnasium's classic control tasks, from their equations."""

import math
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from numpy.random import Generator

from sb3_a2c_variants.compat.gymnasium import has_sutton_barto_reward
from sb3_a2c_variants.envs.compiled.port import Port

Outcome = tuple[float, bool]


class CartPole(Port):
    """Barto, Sutton and Anderson (1983), without friction. The state is x, its speed, the angle and its speed."""

    state_size = 4
    parameters = (
        *("gravity", "masspole", "total_mass", "length", "polemass_length", "force_mag", "tau"),
        *("kinematics_integrator", "theta_threshold_radians", "x_threshold"),
    )

    def __init__(self, original: gym.Env) -> None:
        super().__init__(original)
        self.rewards = (0.0, -1.0) if has_sutton_barto_reward(original) else (1.0, 1.0)

    def reset_state(self: Any, state: np.ndarray, rng: Generator) -> None:
        for j in range(4):
            state[j] = rng.uniform(-0.05, 0.05)

    def step_state(self: Any, state: np.ndarray, action: int, rng: Generator) -> Outcome:
        sin, cos, force = math.sin(state[2]), math.cos(state[2]), self.force_mag if action == 1 else -self.force_mag
        push = (force + self.polemass_length * state[3] ** 2 * sin) / self.total_mass
        inertia = self.length * (4 / 3 - self.masspole * cos**2 / self.total_mass)
        angular = (self.gravity * sin - cos * push) / inertia
        linear = push - self.polemass_length * angular * cos / self.total_mass
        is_explicit = self.kinematics_integrator == "euler"
        for j, acceleration in ((0, linear), (2, angular)):
            speed = state[j + 1] + self.tau * acceleration
            state[j] += self.tau * (state[j + 1] if is_explicit else speed)
            state[j + 1] = speed
        fell = abs(state[0]) > self.x_threshold or abs(state[2]) > self.theta_threshold_radians
        return self.rewards[int(fell)], fell


class Acrobot(Port):
    """Sutton and Barto's (1998, section 11.3). The state is the two angles, then their speeds."""

    state_size = 4
    parameters = (
        *("dt", "LINK_LENGTH_1", "LINK_MASS_1", "LINK_MASS_2", "LINK_COM_POS_1", "LINK_COM_POS_2", "LINK_MOI"),
        *("MAX_VEL_1", "MAX_VEL_2", "AVAIL_TORQUE", "torque_noise_max", "book_or_nips"),
    )

    def __init__(self, original: gym.Env) -> None:
        super().__init__(original)
        self.AVAIL_TORQUE = np.array(self.original.AVAIL_TORQUE, float)

    def reset_state(self: Any, state: np.ndarray, rng: Generator) -> None:
        for j in range(4):
            state[j] = np.float32(rng.uniform(-0.1, 0.1))

    def step_state(self: Any, state: np.ndarray, action: int, rng: Generator) -> Outcome:
        torque = self.AVAIL_TORQUE[action]
        if self.torque_noise_max > 0:
            torque += rng.uniform(-self.torque_noise_max, self.torque_noise_max)
        # One step of the classical Runge-Kutta method.
        k1 = self.rates(state, (0.0, 0.0, 0.0, 0.0), 0.0, torque)
        k2 = self.rates(state, k1, self.dt / 2, torque)
        k3 = self.rates(state, k2, self.dt / 2, torque)
        k4 = self.rates(state, k3, self.dt, torque)
        for j in range(4):
            state[j] += self.dt / 6 * (k1[j] + 2 * k2[j] + 2 * k3[j] + k4[j])
        state[0], state[1] = _wrapped(state[0]), _wrapped(state[1])
        state[2], state[3] = _clipped(state[2], self.MAX_VEL_1), _clipped(state[3], self.MAX_VEL_2)
        is_up = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
        return 0.0 if is_up else -1.0, is_up

    def rates(self: Any, state: np.ndarray, slope: tuple[float, ...], time: float, torque: float) -> tuple[float, ...]:
        """The state's derivative, at ``state + time * slope``."""
        upper, lower = state[0] + time * slope[0], state[1] + time * slope[1]
        upper_speed, lower_speed = state[2] + time * slope[2], state[3] + time * slope[3]
        m1, m2, l1 = self.LINK_MASS_1, self.LINK_MASS_2, self.LINK_LENGTH_1
        c1, c2, gravity = self.LINK_COM_POS_1, self.LINK_COM_POS_2, 9.8
        coupling, whirl = m2 * l1 * c2 * math.cos(lower), m2 * l1 * c2 * math.sin(lower)
        # The mass matrix, and the forces of gravity and rotation on each joint.
        m22 = m2 * c2**2 + self.LINK_MOI
        m11, m12 = m1 * c1**2 + self.LINK_MOI + m2 * l1**2 + 2 * coupling + m22, m22 + coupling
        weight = m2 * c2 * gravity * math.sin(upper + lower)
        force1 = (m1 * c1 + m2 * l1) * gravity * math.sin(upper) + weight
        force1 -= whirl * lower_speed * (lower_speed + 2 * upper_speed)
        force2 = weight if self.book_or_nips == "nips" else weight + whirl * upper_speed**2
        lower_acceleration = (torque + m12 / m11 * force1 - force2) / (m22 - m12**2 / m11)
        return upper_speed, lower_speed, -(m12 * lower_acceleration + force1) / m11, lower_acceleration

    def observe(self, state: np.ndarray) -> tuple[float, ...]:
        return math.cos(state[0]), math.sin(state[0]), math.cos(state[1]), math.sin(state[1]), state[2], state[3]


class _Car(Port):
    """Moore (1990). The state is the position and the speed."""

    state_size = 2
    parameters: ClassVar[tuple[str, ...]] = (
        "min_position",
        "max_position",
        "max_speed",
        "goal_position",
        "goal_velocity",
    )

    def reset_state(self, state: np.ndarray, rng: Generator) -> None:
        state[0] = rng.uniform(-0.6, -0.4)

    def drive(self: Any, state: np.ndarray, push: float, gravity: float) -> bool:
        """Return whether the car has arrived."""
        speed = _clipped(state[1] + (push - gravity * math.cos(3 * state[0])), self.max_speed)
        state[0] = min(max(state[0] + speed, self.min_position), self.max_position)
        state[1] = 0.0 if state[0] == self.min_position and speed < 0 else speed
        return state[0] >= self.goal_position and state[1] >= self.goal_velocity


class MountainCar(_Car):
    parameters = (*_Car.parameters, "force", "gravity")

    def step_state(self: Any, state: np.ndarray, action: int, rng: Generator) -> Outcome:
        return -1.0, self.drive(state, (action - 1) * self.force, self.gravity)


class MountainCarContinuous(_Car):
    parameters = (*_Car.parameters, "min_action", "max_action", "power")

    def step_state(self: Any, state: np.ndarray, action: np.ndarray, rng: Generator) -> Outcome:
        pedal = float(action[0])
        arrived = self.drive(state, min(max(pedal, self.min_action), self.max_action) * self.power, 0.0025)
        return 100.0 * arrived - 0.1 * pedal**2, arrived


class Pendulum(Port):
    """A rod with a motor at its end. The state is its angle from upright, and that angle's speed."""

    state_size = 2
    parameters = ("max_speed", "max_torque", "dt", "g", "m", "l")

    def reset_state(self, state: np.ndarray, rng: Generator) -> None:
        state[0], state[1] = rng.uniform(-math.pi, math.pi), rng.uniform(-1.0, 1.0)

    def step_state(self: Any, state: np.ndarray, action: np.ndarray, rng: Generator) -> Outcome:
        torque = _clipped(float(action[0]), self.max_torque)
        cost = _wrapped(state[0]) ** 2 + 0.1 * state[1] ** 2 + 0.001 * torque**2
        acceleration = 1.5 * self.g / self.l * math.sin(state[0]) + 3 * torque / (self.m * self.l**2)
        state[1] = _clipped(state[1] + acceleration * self.dt, self.max_speed)
        state[0] += state[1] * self.dt
        return -cost, False

    def observe(self, state: np.ndarray) -> tuple[float, ...]:
        return math.cos(state[0]), math.sin(state[0]), state[1]

    def _shown(self) -> dict[str, Any]:
        return super()._shown() | {"last_u": None}


def _clipped(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


def _wrapped(angle: float) -> float:
    """Between -pi and pi."""
    return angle - 2 * math.pi * np.rint(angle / (2 * math.pi))
