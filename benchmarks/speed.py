"""Our speed, start-up and memory beside Stable-Baselines3's, or beside another commit's.

Run it on a quiet Linux machine. Contestants run in turn, round after round, and each ratio is the
median of the rounds' ratios.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable

from benchmarks.measure import (
    PONG,
    TRAINER,
    Measurement,
    hardware,
    in_short_turns,
    median,
    ours,
    running,
    sb3,
    trainer_of,
)

RECIPES = {
    "default": [],
    "fast": ["--preset", "fast"],
    "turbo": ["--preset", "turbo"],
    "ppo": ["--algo", "ppo"],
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
            results: dict[str, list[Measurement]] = {"ours": [], commit: []}
            for _ in range(rounds):
                with tempfile.TemporaryDirectory() as folder:
                    commands = [
                        [*program, *flags, "--no-cuda", "--log-dir", f"{folder}/{index}"]
                        for index, program in enumerate((TRAINER, theirs))
                    ]
                    for who, each in zip(results, in_short_turns(commands, seconds), strict=True):
                        results[who].append(each)
                        print(f"  {who:<26}{each}", flush=True)
            report(results)


def pong(rounds: int, seconds: float) -> None:
    contestants = {
        "ours": lambda: ours(seconds, "--env-name", PONG, "--num-processes", "16"),
        "SB3 SubprocVecEnv": lambda: sb3(seconds, PONG, "subproc"),
        "SB3 DummyVecEnv": lambda: sb3(seconds, PONG, "dummy"),
    }
    in_turn(rounds, contestants)


def presets(rounds: int, seconds: float) -> None:
    contestants = {
        "turbo": lambda: ours(seconds, *RECIPES["turbo"]),
        "turbo with V-trace": lambda: ours(seconds, *RECIPES["turbo"], "--replay-method=v-trace"),
        "fast": lambda: ours(seconds, *RECIPES["fast"]),
    }
    in_turn(rounds, contestants)


def ppo(rounds: int, seconds: float) -> None:
    game = "BreakoutNoFrameskip-v4"
    contestants = {
        "ours": lambda: ours(seconds, "--algo", "ppo", "--env-name", game),
        "SB3 SubprocVecEnv": lambda: sb3(seconds, game, "subproc", 8, "cpu", "ppo"),
        "SB3 DummyVecEnv": lambda: sb3(seconds, game, "dummy", 8, "cpu", "ppo"),
    }
    in_turn(rounds, contestants)


def cartpole(rounds: int, seconds: float) -> None:
    contestants = {
        "ours": lambda: ours(seconds / 3, "--env-name", "CartPole-v1"),
        "SB3 DummyVecEnv": lambda: sb3(seconds / 3, "CartPole-v1", "dummy"),
        "SB3 SubprocVecEnv": lambda: sb3(seconds / 3, "CartPole-v1", "subproc"),
    }
    in_turn(rounds, contestants)


def scale(rounds: int, seconds: float) -> None:
    def with_envs(count: int) -> Callable[[], Measurement]:
        return lambda: ours(seconds / 2, "--num-processes", str(count), "--log-interval", "2")

    in_turn(rounds, {f"{count} environments": with_envs(count) for count in (16, 64, 160)})


def envs(rounds: int, seconds: float) -> None:
    without_learner(rounds, seconds, "ours", "ale", "sb3")


def mario(rounds: int, seconds: float) -> None:
    without_learner(rounds, seconds, "retro", "nes-py")


def without_learner(rounds: int, seconds: float, *names: str) -> None:
    rates: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name, found in rates.items():
            command = [sys.executable, "-m", "benchmarks.envs_alone", name, str(seconds / 3)]
            with running(command) as process:
                found.append(float(process.stdout.readline()))
            print(f"  {name:<26}{found[-1]:7,.0f} steps/s", flush=True)
    for name, found in rates.items():
        ratio = statistics.median(a / b for a, b in zip(rates[names[0]], found, strict=True))
        print(f"median {name:<21}{statistics.median(found):7,.0f} steps/s; first / it {ratio:.2f}")


PARTS = {part.__name__: part for part in (pong, presets, ppo, envs, mario, cartpole, scale)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--against", metavar="COMMIT", help="time only Pong, beside this commit")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=6, help="that each training run is timed")
    options = parser.parse_args()
    print(f"{hardware()}. Columns: steady rate, time to the first log line, PSS.")
    if options.against:
        against(options.against, options.rounds, options.seconds)
        return
    for name in options.only:
        print(f"\n{name}")
        PARTS[name](options.rounds, options.seconds)


if __name__ == "__main__":
    main()
