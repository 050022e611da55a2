"""Starting from an expert or from demonstrations, and scoring a plain function."""

import json
import runpy
from functools import partial

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.data_collector import EpisodeBuffer

import a2c
from a2c.envs.actions import ActionMapper
from tests.action_envs import ACTING, Crane, lift
from tests.parts import parts
from tests.policies import MIXED, VECTORS
from tests.running import ROOT, TOY, assert_same_run, call, rows, saved, train
from tests.test_envs.test_spaces import ACTIONS
from tests.toy_envs import Toy

pytestmark = pytest.mark.filterwarnings("ignore:`.*` is set to None", "ignore:env_spec is None")
HERE = "tests.test_imitation:"


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def balance(observation):
    return int(observation[2] + 0.5 * observation[3] > 0)


def record(env, expert, games, name="games-v0", change=lambda game: game):
    def batched(space, members):
        return concatenate(space, members, create_empty_array(space, len(members)))

    buffers = []
    for seed in range(games):
        observations, actions, ends = [env.reset(seed=seed)[0]], [], ()
        while not any(ends):
            actions.append(expert(observations[-1]))
            observation, _, *ends, _ = env.step(actions[-1])
            observations.append(observation)
        game = {
            "observations": batched(env.observation_space, observations),
            "actions": batched(env.action_space, actions),
            **{key: [0] * len(actions) for key in ("rewards", "terminations", "truncations")},
        }
        buffers.append(EpisodeBuffer(**change(game)))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers(name, buffers, **spaces)
    return name


@pytest.mark.parametrize("scale", ["bounds", "auto", "loose"])
@pytest.mark.parametrize("space", [*ACTIONS, Box(-1e6, 1e6, (2,)), Box(3, 3, (1,))], ids=str)
def test_an_action_is_mapped_to_the_row_that_plays_it(space, scale):
    mapper = ActionMapper(space, scale)
    space.seed(0)
    for action in (space.sample() for _ in range(20)):
        played = mapper.to_env(mapper.from_env(action).tolist())
        flat = (gym.spaces.flatten(space, each) for each in (played, action))
        np.testing.assert_allclose(*flat, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "settings", [{}, {"vec_env": "subproc"}, {"env": "vector"}], ids=["serial", "workers", "vector"]
)
def test_the_expert_is_asked_about_each_step_in_the_environments_own_terms(settings):
    task = VECTORS | {"expert": balance, "num_stack": 3} | settings
    if "env" in settings:
        task["env"] = gym.make_vec("CartPole-v1", 5, "sync", max_episode_steps=7)
        del task["env_name"], task["max_episode_length"]
    with parts(**task) as run:
        stacks = [run.collector.collect(n)[0].observations[:-1].clone() for n in range(3)]
        stacks = torch.cat(stacks).flatten(0, 1).numpy()
        batch = run.algorithm.demonstrations.batch(np.arange(60), 3)
    assert np.array_equal(np.hstack(batch["frames"] * batch["is_real"][..., None]), stacks)
    asked = batch["weights"] > 0
    assert asked.sum() == (55 if "env" in settings else 60)
    assert batch["actions"][asked, 0].tolist() == [balance(stack[-4:]) for stack in stacks[asked]]


def test_the_expert_is_not_asked_about_a_state_in_which_the_game_is_over():
    go_right = dict.fromkeys(set(range(16)) - {5, 7, 11, 12, 15}, 2).__getitem__
    lakes = partial(gym.make_vec, "FrozenLake-v1", 5, "sync")
    assert len(a2c.evaluate(go_right, 10, env=lakes())["scores"]) == 10
    with parts(env=lakes(), expert=go_right, num_steps=30) as run:
        rollout, _ = run.collector.collect(0)
        weights = run.algorithm.demonstrations.batch(np.arange(150), 1)["weights"]
    assert rollout.autoreset.any() and np.array_equal(weights, ~rollout.autoreset.flatten())


def test_the_loss_is_the_fading_weight_times_the_negative_log_likelihood():
    task = VECTORS | {"expert": lambda observation: 1, "imitation_steps": 60, "imitation_coef": 2}
    with parts(**task) as run:
        imitation, losses = run.algorithm.objectives["expert"], []
        run.model.actor.linear.weight.data.zero_()
        run.model.actor.linear.bias.data = torch.tensor([0.75, 0.25]).log()
        for update in range(4):
            rollout, _ = run.collector.collect(update)
            imitation.before_step()
            losses.append(torch.as_tensor(imitation(rollout, None).loss).item())
    assert losses == pytest.approx(np.log(4) * np.array([2, 0.2, 0.02, 0]))


def test_an_expert_at_its_bounds_has_a_moderate_loss():
    """At a bound itself, a fresh policy that ends in tanh would have a loss of about 100."""

    def first_loss(torque):
        task = {"env_name": "Pendulum-v1", "preset": "turbo", "expert": lambda _: [torque]}
        with parts(**task) as run:
            imitation, (rollout, _) = run.algorithm.objectives["expert"], run.collector.collect(0)
            imitation.before_step()
            return imitation(rollout, None).loss.item()

    assert first_loss(-2.0) == pytest.approx(first_loss(2.0), rel=0.2)
    assert first_loss(0.0) < first_loss(2.0) < 15


class Dial(Toy):
    """Shows a temperature in kelvin, and pays nothing, so only imitation can teach it."""

    observation_space = gym.spaces.Dict(kelvin=Box(0, 1000, (1,)))
    action_space = gym.spaces.Dict(fan=Discrete(2, start=3), watts=Box(100, 900, (1,)))

    def observe(self):
        return {"kelvin": self.np_random.uniform(280, 320, 1).astype(np.float32)}

    def play(self, action):
        return 0.0, self.t == 10


def thermostat(observation):
    kelvin = observation["kelvin"]
    return {"fan": 3 + int(kelvin[0] > 300), "watts": 500 - 15 * (kelvin - 300)}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["expert", "demonstrations"])
@pytest.mark.parametrize("settings", [{}, {"algo": "ppo"}, {"preset": "turbo"}], ids=str)
def test_each_algorithm_learns_the_experts_mixed_actions(settings, source, tmp_path):
    given = thermostat if source == "expert" else record(Dial(), thermostat, 20)
    task = settings | {source: given, "num_frames": 12_288, "eval_episodes": 0}
    agent = a2c.train(a2c.Config(**task, log_dir=tmp_path / "run"), Dial)
    for kelvin in (285, 295, 305, 315):
        observation = {"kelvin": np.float32([kelvin])}
        found, wanted = agent.predict(observation, deterministic=True)[0], thermostat(observation)
        assert found["fan"] == wanted["fan"]
        assert found["watts"] == pytest.approx(wanted["watts"], abs=40)


def test_a_data_set_is_read_by_its_id_or_its_folder_as_the_policy_would_see_it(datasets):
    env = Crane(is_strict=False)
    name = record(env, lift, 3, "cranes/lift-v0")
    for given in (name, datasets / name, datasets / name / "data"):
        with parts(**MIXED, demonstrations=given) as run:
            batch = run.algorithm.demonstrations.batch(np.arange(18), 2)
        assert batch["is_real"][0].tolist() == [False, *[True] * 5] * 3
        first = env.reset(seed=0)[0]
        assert np.array_equal(
            batch["frames"][1, 0], gym.spaces.flatten(env.observation_space, first)
        )
        assert np.array_equal(
            batch["actions"][0], ActionMapper(env.action_space).from_env(lift(first))
        )


def test_games_that_were_recorded_in_make_env_lose_their_stacks():
    task = VECTORS | {"num_stack": 3}
    name = record(a2c.make_env(a2c.Config(**task)), lambda stack: balance(stack[-4:]), 1)
    with parts(**task, demonstrations=name) as run:
        batch = run.algorithm.demonstrations.batch(np.arange(7), 3)
    stacks = minari.load_dataset(name)[0].observations[:-1]
    assert np.array_equal(np.hstack(batch["frames"] * batch["is_real"][..., None]), stacks)


def test_a_resume_is_exact_and_needs_neither_source_once_imitation_is_over(tmp_path, datasets):
    def dithering(observation):
        return balance(observation + np.random.normal(0, 0.1, 4))

    name = record(gym.make("CartPole-v1", max_episode_steps=20), balance, 2)
    task = VECTORS | {"expert": dithering, "demonstrations": name, "imitation_steps": 200}
    task |= {"num_stack": 2, "log_interval": 1}
    whole = train(tmp_path / "whole", **task, num_frames=300)
    broken = train(tmp_path / "broken", **task, num_frames=100)
    with pytest.raises(a2c.UsageError, match="Pass the expert's function from Python"):
        a2c.train(a2c.Config(resume=broken, num_frames=200))
    a2c.train(a2c.Config(resume=broken, num_frames=200, expert=dithering))
    minari.delete_dataset(name)
    a2c.train(a2c.Config(resume=broken, num_frames=300))
    assert_same_run(whole, broken)
    assert ["expert_loss" in row for row in rows(whole)] == [True] * 10 + [False] * 5
    assert not saved(whole)["training"]["collector"]["demonstrations"]["answers"]


@pytest.mark.parametrize(
    ("env_name", "change", "message"),
    [
        ("Acrobot-v1", {}, r"its observation is Box.*\(4,\)"),
        ("CartPole-v1", {"actions": np.full(5, 2)}, "in game 0, the action must lie in Discrete"),
        ("CartPole-v1", {"observations": np.full((6, 4), np.nan)}, "not finite"),
    ],
)
def test_data_that_does_not_fit_is_refused_before_a_run_begins(env_name, change, message, tmp_path):
    env = gym.make("CartPole-v1", max_episode_steps=5)
    name = record(env, balance, 1, change=lambda game: game | change)
    with pytest.raises(a2c.UsageError, match=message):
        train(tmp_path / "run", env_name=env_name, demonstrations=name)
    assert not (tmp_path / "run").exists()


def test_actions_in_other_units_are_refused():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=3), -1, 1)
    name = record(env, lambda observation: np.float32([1]), 1)
    with pytest.raises(a2c.UsageError, match=r"its action is Box\(-1.0, 1.0"):
        a2c.resolve(a2c.Config(env_name="Pendulum-v1", demonstrations=name))


def test_a_missing_or_damaged_data_set_is_refused(datasets):
    config = a2c.Config(env_name="CartPole-v1", demonstrations="games-v0")
    with pytest.raises(a2c.UsageError, match="neither the folder of a Minari data set"):
        a2c.resolve(config)
    record(gym.make("CartPole-v1", max_episode_steps=5), balance, 1)
    (datasets / "games-v0/data/main_data.hdf5").write_bytes(b"damaged")
    with pytest.raises(a2c.UsageError, match="games-v0 cannot be used"):
        a2c.resolve(config)
    metadata = datasets / "games-v0/data/metadata.json"
    metadata.write_text(json.dumps({"env_spec": gym.spec("CartPole-v1").to_json()}))
    with pytest.raises(a2c.UsageError, match="does not give its spaces"):
        a2c.resolve(config)


@pytest.mark.parametrize(
    ("expert", "message"),
    [
        (lambda observation: 2, r"gave 2, and the action must lie in Discrete\(2\)"),
        (lambda observation: (1, None), "must be finite numbers that fit"),
        (lambda observation: None, "gave None"),
        (lambda observation: observation["x"], "the expert raised IndexError"),
    ],
)
def test_an_experts_fault_is_named(expert, message, tmp_path):
    with pytest.raises(a2c.RunError, match=message):
        train(tmp_path, **VECTORS, expert=expert, num_frames=40)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expert": "balance"}, "as module:function"),
        ({"expert": HERE + "balanse"}, "Did you mean"),
        ({"expert": HERE + "Dial"}, "must be a function"),
        ({"expert": balance, "recurrent_policy": True}, "cannot go with recurrent_policy=True"),
        ({"expert": balance, "overlap": True}, "cannot go with overlap=True"),
        ({"expert": balance, "env_wrapper": "gymnasium.wrappers:NormalizeObservation"}, "units"),
        ({"imitation_steps": 5}, "does nothing without expert"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(a2c.UsageError, match=message):
        a2c.resolve(a2c.Config(env_name="CartPole-v1", **settings))


def test_an_expert_that_only_a_strangers_file_names_is_not_called(tmp_path, monkeypatch):
    run = tmp_path / "run"
    assert call(**VECTORS, expert=HERE + "balance", num_frames=40, log_dir=run) == 0
    assert a2c.resolve(a2c.Config(resume=run)).expert == HERE + "balance"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(a2c.UsageError, match=r"names the expert.*trust=True"):
        a2c.resolve(a2c.Config(resume=run))
    assert a2c.resolve(a2c.Config(resume=run), trust=True) and a2c.evaluate(run, 1)


def test_a_function_is_scored_on_the_games_that_an_agent_plays(tmp_path):
    task = {"env_name": "Pendulum-v1", "num_frames": 80, "eval_episodes": 0}
    agent = a2c.train(a2c.Config(**task, log_dir=tmp_path))
    expected = a2c.evaluate(agent, 3, deterministic=True, seed=4)

    def function(observation):
        return agent.predict(observation, deterministic=True)[0]

    for where in ({"env": "Pendulum-v1"}, {"env_name": "Pendulum-v1", "num_processes": 2}):
        found = a2c.evaluate(function, 3, seed=4, **where)
        assert found.keys() == expected.keys()
        assert found["scores"] == pytest.approx(expected["scores"], rel=1e-4)
    with pytest.raises(a2c.UsageError, match="give one as env"):
        a2c.evaluate(function)


def test_a_function_plays_in_any_kind_of_environment():
    make = partial(gym.make, "CartPole-v1", max_episode_steps=50)
    for env in (make, gym.vector.SyncVectorEnv([make] * 3)):
        assert a2c.evaluate(balance, 4, env=env)["scores"] == [50] * 4
    assert a2c.evaluate(lift, 2, env=ACTING + "Crane-v0")["lengths"] == [6, 6]
    assert (
        a2c.evaluate(lambda _: 0, 1, env=TOY + "Counter-v0", env_kwargs={"length": 2})["mean"] == 6
    )


def test_the_example_records_keys_and_trains_from_them(tmp_path, monkeypatch):
    pytest.importorskip("jax", reason="Recording needs minari[create]: make test-packages.")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    example = runpy.run_path(str(ROOT / "examples" / "learn_from_keyboard.py"))
    pygame, held, wins = example["pygame"], set(), []

    def press(before, after, action, reward, terminated, *_):
        wanted = {pygame.K_RIGHT if after[1] > 0 else pygame.K_LEFT}
        wins.extend([True] * int(terminated))
        if terminated and len(wins) % 2 == 0:
            wanted = {pygame.K_ESCAPE}
        for kind, keys in ((pygame.KEYUP, held - wanted), (pygame.KEYDOWN, wanted - held)):
            for key in keys:
                pygame.event.post(pygame.event.Event(kind, key=key))
        held.clear()
        held.update(wanted - {pygame.K_ESCAPE})

    for _ in range(2):  # The second sitting adds to the first.
        example["record"](callback=press, fps=1000)
    assert minari.load_dataset(example["DATASET"]).total_episodes == 4
    agent = example["train"](num_frames=20_000, log_dir=tmp_path / "run")
    assert a2c.evaluate(agent)["mean"] > -160  # Without them, it never reaches the flag.
