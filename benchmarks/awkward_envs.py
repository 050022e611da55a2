"""Eight small tasks in the units of their trades, which benchmarks/defaults.py trains on."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def reals(size, low=-np.inf, high=np.inf):
    return spaces.Box(low, high, (size,), np.float32)


class Task(gym.Env):
    """A subclass gives `begin`, `observe` and `play`. A game lasts `length` steps at most."""

    length = 40

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin(self.np_random)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        reward, is_over = self.play(action, self.np_random)
        return self.observe(), float(reward), is_over, not is_over and self.time >= self.length, {}


class Kiln(Task):
    """Holds a temperature in kelvin with a burner of three levels. Every reward is a cost."""

    observation_space, action_space = reals(2, 0, 5000), spaces.Discrete(3)

    def begin(self, random):
        self.kelvin, self.wanted = random.uniform(1460, 1540, 2)

    def observe(self):
        return np.float32([self.kelvin, self.wanted])

    def play(self, action, random):
        self.kelvin += 6 * (action - 1) + random.normal()
        return -250 * abs(self.kelvin - self.wanted), False


class Focus(Task):
    """Moves a lens by micrometres. Observations are in metres, and costs in square metres."""

    observation_space, action_space = reals(1), reals(1, -2e-6, 2e-6)

    def begin(self, random):
        self.error = random.uniform(-1e-5, 1e-5)

    def observe(self):
        return np.float32([self.error])

    def play(self, action, random):
        self.error += float(action[0]) + random.normal(0, 1e-7)
        return -(self.error**2), False


class Reservoir(Task):
    """Releases 0 to 400 cubic metres a second, to meet a town's demand. It pays in cents."""

    observation_space, action_space = reals(2, 0), reals(1, 0, 400)

    def begin(self, random):
        self.demand, self.volume = random.uniform(40, 360), random.uniform(8e7, 9e7)

    def observe(self):
        return np.float32([self.demand, self.volume])

    def play(self, action, random):
        released = float(action[0])
        income = 900 * min(released, self.demand) - 450 * released
        self.volume += 3600 * (200 - released)
        self.demand = np.clip(self.demand + random.normal(0, 15), 40, 360)
        return income, False


class Trim(Task):
    """Levels a wing by a few degrees. The bounds of a million only mean that there are none."""

    observation_space, action_space = reals(3), reals(2, -1e6, 1e6)

    def begin(self, random):
        self.angles, self.pascals = random.uniform(-5, 5, 2), random.normal(101_325, 500)

    def observe(self):
        return np.float32([*self.angles + 180, self.pascals])

    def play(self, action, random):
        self.angles = np.clip(self.angles + 0.4 * action, -30, 30)
        return -np.abs(self.angles).sum(), False


class Winch(Task):
    """Holds a load at its mark against the wind. It needs most of its 500 newtons, either way."""

    observation_space, action_space = reals(2), reals(1, -500, 500)

    def begin(self, random):
        self.millimetres, self.wind = random.uniform(11_000, 13_000), random.uniform(-300, 300)

    def observe(self):
        return np.float32([self.millimetres, self.wind])

    def play(self, action, random):
        self.millimetres = np.clip(self.millimetres + action[0] + self.wind, 8000, 16_000)
        return -abs(self.millimetres - 12_000), False


class Courier(Task):
    """Crosses a grid of streets, by map coordinates in metres. Only the delivery pays."""

    observation_space, action_space = reals(2), spaces.Discrete(4)
    length = 30

    def begin(self, random):
        self.corner = random.integers(3, size=2)

    def observe(self):
        return np.float32([448_000, 5_411_000] + 100 * self.corner)

    def play(self, action, random):
        self.corner = np.clip(self.corner + [(1, 0), (-1, 0), (0, 1), (0, -1)][action], 0, 6)
        has_arrived = self.corner.tolist() == [6, 5]
        return 0.002 * has_arrived, has_arrived


class Loans(Task):
    """Grants or refuses one loan, from a Dict. A fee of 1,000 is paid either way."""

    observation_space = spaces.Dict(
        income=spaces.Box(0, 10**6, (1,), np.int64),
        region=spaces.Discrete(4),
        history=spaces.MultiBinary(2),
    )
    action_space = spaces.Discrete(2)

    def begin(self, random):
        self.income, self.region = random.integers(20_000, 80_000, 1), int(random.integers(4))
        self.history = (random.random(2) < 0.1).astype(np.int8)

    def observe(self):
        return {"income": self.income, "region": self.region, "history": self.history}

    def play(self, action, random):
        needed = 35_000 + 8000 * self.region + 20_000 * int(self.history.sum())
        return 1000 + action * (50 if self.income[0] > needed else -50), True


class ManyLoans(Loans):
    """Has forty loans in a game. benchmarks/speed.py times it beside `Loans`."""

    def play(self, action, random):
        reward, _ = super().play(action, random)
        self.begin(random)
        return reward, False


class HotSpot(Task):
    """Names the row and the column of a faint hot spot in a thermal image. A miss is a cost."""

    observation_space = spaces.Box(0, 1000, (12, 12, 1), np.float32)
    action_space = spaces.MultiDiscrete([3, 3])
    length = 10

    def begin(self, random):
        self.spot = random.integers(3, size=2)

    def observe(self):
        kelvin = self.np_random.normal(293, 0.1, (12, 12, 1))
        top, left = 4 * self.spot
        kelvin[top : top + 4, left : left + 4] += 0.5
        return np.float32(kelvin)

    def play(self, action, random):
        misses = np.count_nonzero(action != self.spot)
        self.begin(random)
        return -40 * misses - 5, False


TASKS = (Kiln, Focus, Reservoir, Trim, Winch, Courier, Loans, HotSpot)
for task in (*TASKS, ManyLoans):
    gym.register(f"{task.__name__}-v0", task)
