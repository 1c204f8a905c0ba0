"""Small problems as users write them: in their own units, with nothing scaled for a learner.

No preset was tuned on them. ``Scheduling``, ``Battery`` and ``Reactor`` each come with a simple rule, a function from
an observation to an action, whose score is the yardstick for a learnt policy.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Reset = tuple[np.ndarray, dict[str, Any]]
Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Scheduling(gym.Env):
    """Send each of a shift's 50 jobs to one of three machines, or turn it down.

    A job pays its price if it is done by its deadline, and costs a fine if it is late. The machines differ in speed,
    and lose time when they change from one product to the other. More work arrives than they can do.

    Observation: the job's minutes of work, minutes to its deadline, price and product; each machine's backlog in
    minutes; each machine's last product; the number of jobs left. Action: 0 turns the job down, 1 to 3 name a machine.
    Reward: currency.
    """

    JOBS = 50
    SPEEDS = np.array([1.5, 1.0, 0.6])
    CHANGEOVER_MINUTES = 20.0
    MEAN_MINUTES_BETWEEN_JOBS = 12.0
    FINE = 300.0

    def __init__(self) -> None:
        high = np.array([90, 240, 900, 1, np.inf, np.inf, np.inf, 1, 1, 1, self.JOBS], dtype=np.float32)
        self.observation_space = spaces.Box(np.zeros_like(high), high)
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.backlogs = np.zeros(3)
        self.last_products = self.np_random.integers(2, size=3)
        self.jobs_left = self.JOBS
        self._draw_job()
        return self._observe(), {}

    def step(self, action: int) -> Step:
        reward = 0.0
        if action > 0:
            machine = action - 1
            changeover = self.CHANGEOVER_MINUTES * (self.last_products[machine] != self.product)
            self.backlogs[machine] += changeover + self.work / self.SPEEDS[machine]
            self.last_products[machine] = self.product
            reward = self.price if self.backlogs[machine] <= self.deadline else -self.FINE
        self.backlogs = np.maximum(self.backlogs - self.np_random.exponential(self.MEAN_MINUTES_BETWEEN_JOBS), 0.0)
        self.jobs_left -= 1
        self._draw_job()
        return self._observe(), reward, self.jobs_left == 0, False, {}

    def _draw_job(self) -> None:
        self.work = self.np_random.uniform(15, 90)
        self.deadline = self.np_random.uniform(60, 240)
        self.price = self.np_random.uniform(100, 900)
        self.product = int(self.np_random.integers(2))

    def _observe(self) -> np.ndarray:
        job = [self.work, self.deadline, self.price, self.product]
        return np.array([*job, *self.backlogs, *self.last_products, self.jobs_left], dtype=np.float32)


def scheduling_rule(observation: np.ndarray) -> int:
    """Take every job that can be on time, on the machine that finishes it first."""
    work, deadline, _, product = observation[:4]
    backlogs, last_products = observation[4:7], observation[7:10]
    finishes = backlogs + Scheduling.CHANGEOVER_MINUTES * (last_products != product) + work / Scheduling.SPEEDS
    return int(finishes.argmin()) + 1 if finishes.min() <= deadline else 0


class Battery(gym.Env):
    """Trade electricity with a 1 MWh battery, hour by hour for three days.

    The price has a morning and an evening peak, and wanders around them. Energy is lost on the way in and on the way
    out, and each use wears the battery. It starts empty, and what is left at the end earns nothing.

    Observation: the stored energy in watt-hours, the price in currency per MWh, the hour of the day, the hours left.
    Action: the power bought in watts; a negative one sells. Reward: currency.
    """

    HOURS = 72
    CAPACITY_WH = 1e6
    MAX_WATTS = 250e3
    EFFICIENCY = 0.95  # each way
    WEAR_PER_MWH = 4.0

    def __init__(self) -> None:
        low = np.array([0, -np.inf, 0, 0], dtype=np.float32)
        high = np.array([self.CAPACITY_WH, np.inf, 23, self.HOURS], dtype=np.float32)
        self.observation_space = spaces.Box(low, high)
        self.action_space = spaces.Box(-self.MAX_WATTS, self.MAX_WATTS, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.stored_wh = 0.0
        self.hour = 0
        self.surprise = self.np_random.normal(0, 13)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        most_sold = min(self.MAX_WATTS, self.stored_wh * self.EFFICIENCY)
        most_bought = min(self.MAX_WATTS, (self.CAPACITY_WH - self.stored_wh) / self.EFFICIENCY)
        bought_wh = min(max(float(action[0]), -most_sold), most_bought)
        change_wh = bought_wh * self.EFFICIENCY if bought_wh > 0 else bought_wh / self.EFFICIENCY
        self.stored_wh = min(max(self.stored_wh + change_wh, 0.0), self.CAPACITY_WH)
        reward = -(bought_wh * self._price() + abs(bought_wh) * self.WEAR_PER_MWH) / 1e6
        self.hour += 1
        self.surprise = 0.8 * self.surprise + self.np_random.normal(0, 8)
        return self._observe(), reward, self.hour == self.HOURS, False, {}

    def _price(self) -> float:
        hour = self.hour % 24
        morning = 50 * math.exp(-((hour - 8) ** 2) / 6)
        evening = 90 * math.exp(-((hour - 19) ** 2) / 8)
        return 50 + morning + evening + self.surprise

    def _observe(self) -> np.ndarray:
        return np.array([self.stored_wh, self._price(), self.hour % 24, self.HOURS - self.hour], dtype=np.float32)


def battery_rule(observation: np.ndarray) -> np.ndarray:
    """Buy at full power below 55 a MWh, and sell at full power above 95."""
    price = observation[1]
    direction = 1 if price < 55 else -1 if price > 95 else 0
    return np.array([direction * Battery.MAX_WATTS], dtype=np.float32)


class Reactor(gym.Env):
    """Run a cooled, stirred tank in which a reaction gives off heat, for 200 steps of six seconds.

    A hotter tank makes more product, but heat speeds the reaction, which gives more heat. Above 375 K the plant trips:
    the run ends with a fine. The feed's temperature drifts, and both the feed and the coolant cost money.

    Observation: the reactant's concentration in moles a litre, the tank's and the feed's temperature in kelvin.
    Action: the flows of feed and of coolant, in litres a minute. Reward: currency.
    """

    action_space: spaces.Box
    STEPS = 200
    MINUTES_PER_STEP = 0.1
    SUBSTEPS = 5
    LITRES = 100.0
    FEED_MOLES_PER_LITRE = 1.0
    COOLANT_KELVIN = 290.0
    TRIP_KELVIN = 375.0
    TRIP_FINE = 2000.0
    PRODUCT_PRICE_PER_MOLE = 2.0
    FEED_COST_PER_LITRE = 0.8
    COOLANT_COST_PER_LITRE = 0.1

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.array([1, np.inf, np.inf], dtype=np.float32))
        self.action_space = spaces.Box(np.array([20, 0], dtype=np.float32), np.array([150, 300], dtype=np.float32))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.concentration = self.np_random.uniform(0.3, 0.5)
        self.kelvin = self.np_random.uniform(335, 350)
        self.feed_kelvin = self.np_random.normal(330, 4)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        feed, coolant = np.clip(action, self.action_space.low, self.action_space.high).tolist()
        moles = sum(self._react(feed, coolant) for _ in range(self.SUBSTEPS))
        cost = (feed * self.FEED_COST_PER_LITRE + coolant * self.COOLANT_COST_PER_LITRE) * self.MINUTES_PER_STEP
        tripped = self.kelvin > self.TRIP_KELVIN
        reward = -self.TRIP_FINE if tripped else moles * self.PRODUCT_PRICE_PER_MOLE - cost
        self.feed_kelvin += 0.03 * (330 - self.feed_kelvin) + self.np_random.normal(0, 1)
        self.steps += 1
        return self._observe(), reward, tripped, self.steps == self.STEPS, {}

    def _react(self, feed: float, coolant: float) -> float:
        """Advance the mass and heat balances by one Euler step, and return the moles of product made."""
        minutes = self.MINUTES_PER_STEP / self.SUBSTEPS
        rate = math.exp(8750 * (1 / 350 - 1 / self.kelvin))  # Arrhenius: once a minute at 350 K
        reacted = self.concentration * -math.expm1(-rate * minutes)
        renewed = feed / self.LITRES * minutes
        cooled = 0.6 * coolant / self.LITRES * minutes * (self.kelvin - self.COOLANT_KELVIN)
        self.concentration += renewed * (self.FEED_MOLES_PER_LITRE - self.concentration) - reacted
        self.kelvin += renewed * (self.feed_kelvin - self.kelvin) + 120 * reacted - cooled
        return reacted * self.LITRES

    def _observe(self) -> np.ndarray:
        return np.array([self.concentration, self.kelvin, self.feed_kelvin], dtype=np.float32)


def reactor_rule(observation: np.ndarray) -> np.ndarray:
    """Keep the feed steady, and hold the tank near 360 K with proportional control of the coolant."""
    coolant = np.clip(100 + 20 * (observation[1] - 360), 0, 300)
    return np.array([100, coolant], dtype=np.float32)


class DoorKey(gym.ObservationWrapper):
    """``MiniGrid-DoorKey-5x5-v0`` with its symbolic view as a flat vector.

    Fetch the key, open the door and reach the goal; only the goal gives a reward. It needs the package ``minigrid``.
    """

    def __init__(self) -> None:
        super().__init__(gym.make("minigrid:MiniGrid-DoorKey-5x5-v0"))
        size = self.env.unwrapped.agent_view_size**2 * 3  # type: ignore[attr-defined]
        self.observation_space = spaces.Box(0, 255, (size,), dtype=np.float32)

    def observation(self, observation: dict[str, Any]) -> np.ndarray:
        return observation["image"].astype(np.float32).ravel()
