"""Our speed, start-up and memory beside our peers', or beside another commit's.

Run it on a quiet Linux machine. Contestants run in turn, round after round, and each ratio is the
median of the rounds' ratios. Steady rates are with --compile, once the cache is full.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.measure import (
    PONG,
    TRAINER,
    Measurement,
    hardware,
    in_short_turns,
    measure,
    median,
    ours,
    peer,
    running,
    trainer_of,
    whole_run,
)

MILLION = "1000000"
RECIPES = {
    "default": [],
    "fast": ["--preset", "fast"],
    "turbo": ["--preset", "turbo"],
    "ppo": ["--algo", "ppo"],
}


class Case(NamedTuple):
    """A run of ours, and the peers that do the same. Each peer is an algorithm and a back end."""

    env: str
    count: int
    flags: str
    peers: list[str]
    peer_flags: str = ""

    def our_flags(self) -> list[str]:
        return ["--env-name", self.env, "--num-processes", str(self.count), *self.flags.split()]

    def peer_commands(self) -> dict[str, list[str]]:
        rest = self.count, *self.peer_flags.split()
        return {name: peer(self.env, *name.split(), *rest) for name in self.peers}


A2C_PEERS, PPO_PEERS = ["a2c dummy", "a2c subproc"], ["ppo dummy", "ppo subproc"]
SAC_PEERS = ["sac dummy", "sbx-sac dummy"]
CASES = {
    "cartpole": Case("CartPole-v1", 16, "", A2C_PEERS),
    "pendulum": Case("Pendulum-v1", 16, "", A2C_PEERS[:1]),
    "ppo-pendulum": Case("Pendulum-v1", 1, "--algo ppo", ["ppo dummy", "sbx dummy"]),
    "ppo-halfcheetah": Case("HalfCheetah-v5", 1, "--algo ppo", ["ppo dummy", "sbx dummy"]),
    "turbo-halfcheetah": Case("HalfCheetah-v4", 8, "--preset turbo --log-interval 5", SAC_PEERS),
    "lstm": Case("Acrobot-v1", 8, "--algo ppo --recurrent-policy", ["lstm dummy"]),
    "dict": Case("benchmarks.awkward_envs:ManyLoans-v0", 16, "", A2C_PEERS[:1]),
    "one-step": Case("benchmarks.awkward_envs:Loans-v0", 16, "", A2C_PEERS[:1]),
    "masks": Case("Taxi-v4", 1, "--algo ppo", ["masks dummy"]),
    "humanoid": Case("Humanoid-v5", 8, "", A2C_PEERS),
    "wide": Case("Acrobot-v1", 256, "--hidden-size 512", A2C_PEERS[:1], "--width 512"),
    "pong": Case(PONG, 16, "", A2C_PEERS),
    "ppo-breakout": Case("BreakoutNoFrameskip-v4", 8, "--algo ppo", PPO_PEERS),
}


def in_turn(rounds: int, contestants: dict[str, Callable[[], Measurement]]) -> None:
    """Prints the first contestant's ratios to each of the others."""
    results: dict[str, list[Measurement]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, contestant in contestants.items():
            results[name].append(contestant())
            print(f"  {name:<26}{results[name][-1]}", flush=True)
    report(results)


def report(results: dict[str, list[Measurement]]) -> None:
    for name, runs in results.items():
        print(f"median {name:<21}{median(runs)}")
    (first, firsts), *others = results.items()
    for name, runs in others:
        pairs = zip(firsts, runs, strict=True)
        ratios = median([Measurement(*(a / b for a, b in zip(*p, strict=True))) for p in pairs])
        print(
            f"{first} / {name}: rate {ratios.rate:.2f}, first line {ratios.first_line:.2f}, "
            f"memory {ratios.memory:.2f}"
        )


def against(commit: str, rounds: int, seconds: float) -> None:
    with trainer_of(commit) as theirs:
        for name, flags in RECIPES.items():
            print(f"\n{name}")
            ours(0, *flags, "--compile")  # This fills the cache.
            results: dict[str, list[Measurement]] = {"ours": [], commit: []}
            for _ in range(rounds):
                with tempfile.TemporaryDirectory() as folder:
                    commands = [
                        [*program, *flags, "--no-cuda", "--log-dir", f"{folder}/{index}"]
                        for index, program in enumerate(([*TRAINER, "--compile"], theirs))
                    ]
                    for who, each in zip(results, in_short_turns(commands, seconds), strict=True):
                        results[who].append(each)
                        print(f"  {who:<26}{each}", flush=True)
            report(results)


def steady(case: Case, rounds: int, seconds: float) -> None:
    contestants = {
        "ours": partial(ours, seconds, *case.our_flags(), "--compile"),
        "ours, eager": partial(ours, seconds, *case.our_flags(), "--no-compile"),
    }
    contestants |= {name: partial(measure, x, seconds) for name, x in case.peer_commands().items()}
    ours(0, *case.our_flags(), "--compile")  # This fills the cache.
    in_turn(rounds, contestants)


def million(case: Case) -> None:
    """Times one whole run, with no flag about compiling."""
    with tempfile.TemporaryDirectory() as folder:
        rest = ["--num-frames", MILLION, "--no-cuda", "--log-dir", folder]
        seconds, memory = whole_run([*TRAINER, *case.our_flags(), *rest])
    print(f"  {seconds:.1f} s, at most {memory:,.0f} MB", flush=True)


def envs(rounds: int, seconds: float) -> None:
    without_learner(rounds, seconds, "ours", "ale", "sb3")


def mario(rounds: int, seconds: float) -> None:
    without_learner(rounds, seconds, "retro", "nes-py")


def without_learner(rounds: int, seconds: float, *names: str) -> None:
    rates: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name, found in rates.items():
            command = [sys.executable, "-m", "benchmarks.envs_alone", name, str(seconds)]
            with running(command) as process:
                found.append(float(process.stdout.readline()))
            print(f"  {name:<26}{found[-1]:7,.0f} steps/s", flush=True)
    for name, found in rates.items():
        ratio = statistics.median(a / b for a, b in zip(rates[names[0]], found, strict=True))
        print(f"median {name:<21}{statistics.median(found):7,.0f} steps/s; first / it {ratio:.2f}")


PARTS = {name: partial(steady, case) for name, case in CASES.items()}
PARTS |= {"envs": envs, "mario": mario}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--against", metavar="COMMIT", help="time only Pong, beside this commit")
    parser.add_argument("--million", nargs="+", choices=CASES, help="time only these whole runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="that each training run is timed")
    options = parser.parse_args()
    print(f"{hardware()}. Columns: steady rate, time to the first log line, PSS.")
    if options.against:
        against(options.against, options.rounds, options.seconds)
        return
    for name in options.million or options.only:
        print(f"\n{name}")
        if options.million:
            million(CASES[name])
        else:
            PARTS[name](options.rounds, options.seconds)


if __name__ == "__main__":
    main()
