import re
import tomllib

import pytest

from a2c import UsageError
from a2c.cli.commands import flags_for, parse_command, parse_training_flags
from a2c.settings.config import SETTINGS, Config, chosen_settings, saved_settings
from a2c.settings.files import read_settings_file
from tests.running import ROOT


def parse(line):
    return parse_training_flags(line.split(), "a2c")


def error_of(line):
    with pytest.raises(UsageError) as caught:
        parse(line)
    return str(caught.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--num-env-steps 1e6", "--num-frames"),
        ("--total-timesteps=1000", "--num-frames"),
        ("-n 1000", "--num-frames"),
        ("--num_global_steps 5e6", "--num-frames"),
        ("--num-envs 8", "--num-processes"),
        ("--vf-coef 0.5", "--value-loss-coef"),
        ("--learning-rate 1e-3", "--lr"),
        ("--num_local_steps 50", "--num-steps"),
        ("--env CartPole-v1", "--env-name"),
        ("--use-gae", "--gae-lambda"),
        ("--no-anneal-lr", "--lr-schedule"),
        ("--eval-freq 10000", "--eval-interval"),
        ("--use_gpu True", "--device"),
        ("--gama 0.9", "--gamma"),
        ("--normalise-obs", "--normalize-obs"),
        ("--no-norm-adv", "--no-normalize-advantages"),
        ("--num-episodes 5", "--help"),
        ("--num-stages 2", "--help"),
        ("--min-time 3", "--help"),
        ("--epsilon-end 0.1", "--help"),
    ],
)
def test_an_unknown_flag_names_ours_or_none(theirs, ours):
    assert set(re.findall(r"--[\w-]+", error_of(theirs).partition(". ")[2])) == {ours}


THEIR_FLAGS = {
    "pytorch-a3c": "lr gamma gae-lambda tau entropy-coef value-loss-coef max-grad-norm seed "
    "num-processes num-steps max-episode-length env-name no-shared",
    "Mario": "world stage action_type beta epsilon batch_size num_local_steps num_global_steps "
    "num_epochs save_interval max_actions log_path saved_path use_gpu non-sample reward_type "
    "pos_stuck",
    "pytorch-a2c-ppo-acktr-gail": "gail gail-experts-dir gail-batch-size gail-epoch eps alpha "
    "use-gae cuda-deterministic log-interval eval-interval num-env-steps log-dir save-dir no-cuda "
    "algo ppo-epoch num-mini-batch clip-param "
    "use-proper-time-limits recurrent-policy use-linear-lr-decay",
    "RL Zoo": "env tensorboard-log trained-agent n-timesteps num-threads eval-freq eval-episodes "
    "n-eval-envs save-freq log-folder vec-env device n-trials optimize-hyperparameters verbose "
    "gym-packages env-kwargs eval-env-kwargs hyperparams conf-file uuid track progress wandb-tags",
    "CleanRL": "exp-name torch-deterministic cuda wandb-project-name wandb-entity capture-video "
    "env-id total-timesteps learning-rate num-envs anneal-lr clip-vloss ent-coef vf-coef target-kl "
    "num-minibatches update-epochs norm-adv no-norm-adv clip-coef",
}


@pytest.mark.parametrize("script", THEIR_FLAGS)
def test_each_flag_of_another_trainer_works_or_is_explained(script):
    for name in THEIR_FLAGS[script].split():
        try:
            parse(f"--{name} 1")
        except UsageError as error:
            assert not re.search("lists them all|Did you mean", str(error)), name


def test_advice_names_only_flags_that_exist():
    table = tomllib.loads((ROOT / "a2c" / "settings" / "other_trainers.toml").read_text("utf-8"))
    named = set(re.findall(r"--(?:no-)?([\w-]+)", " ".join(table.values())))
    assert {name.replace("-", "_") for name in named} <= {*SETTINGS, "config"}


def test_every_unknown_flag_is_reported_at_once():
    lines = error_of("--num-envs 8 --lr 1 --hyperparams a:1 b:2 --zzz").splitlines()
    for line, flag in zip(lines, ["--num-envs", "--hyper", "--zzz"], strict=True):
        assert flag in line


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--recurrent-policy False", "--recurrent-policy is a switch.*write --no-recurrent-policy"),
        ("--load_from_previous_stage True", "--load-from-previous-stage is a switch"),
        ("--color=0", "--color.*'0'"),
    ],
)
def test_a_switch_with_a_value_is_refused(line, cause):
    assert re.search(cause, error_of(line))


def test_a_command_explains_its_own_flags():
    with pytest.raises(UsageError, match=r"(?s)mean --episodes.*--lr.*--use-gae\. --help"):
        parse_command("eval", ["run", "--epsiodes=3", "--lr=1", "--use-gae"], "a2c")
    assert parse_command("eval", ["--json", "1"], "a2c")["run"] == "1"
    assert parse_command("play", ["run", "--world", "2", "--stage", "3"], "a2c")["stage"] == 3


def test_a_repeated_flag_keeps_its_last_value():
    config = parse("--lr bad --lr 2 --crop --no-crop")
    assert (config.lr, config.crop) == (2, False)


def test_settings_survive_the_trip_through_flags():
    odd = {"env_kwargs": {"a": "b c"}, "env_wrapper": ("a:B", "c:D"), "init_from": "--x_y"}
    config = Config(**saved_settings(Config()) | odd | {"target_score": -1e-7, "no_cuda": True})
    again = parse_training_flags(flags_for(chosen_settings(config)), "a2c")
    assert saved_settings(again) == saved_settings(config)
    assert "frame_size" in chosen_settings(again)  # Its None has to overrule a preset's size.


def read(tmp_path, text):
    (file := tmp_path / "settings").write_text(text, "utf-8")
    return read_settings_file(file).settings


@pytest.mark.parametrize("text", ["lr: 0.1", "# mine\n\nCartPole-v1:\n  n_envs: 8", "---\na: 1"])
def test_a_yaml_file_is_refused(tmp_path, text):
    with pytest.raises(UsageError, match=r"key = value.*YAML is not read"):
        read(tmp_path, text)


def test_a_file_gets_our_names_for_all_its_unknown_keys(tmp_path):
    with pytest.raises(UsageError, match=r"(?s)Use num_processes\..*Use lr\..*mean gamma\?"):
        read(tmp_path, "n_envs = 8\nlearning-rate = 1\ngama = 1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr =\xa01", r"'lr =\\xa01'"),
        ("```toml\nlr = 1\n```", "```toml"),
        ("lr = 1\ncrop = True\n", "'crop = True'.*true or false in lower case"),
    ],
)
def test_the_line_that_cannot_be_read_is_shown(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("--algo ppo --epsilon 0.2", "--clip-param"),
        ("--algo acktr --lr 7e-4", "ignores that flag"),
    ],
)
def test_a_command_that_means_something_else_elsewhere_is_told_so(line, note, capsys):
    parse(line)
    assert note in capsys.readouterr().err
