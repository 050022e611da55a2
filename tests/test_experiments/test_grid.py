import re

import pytest

from a2c import UsageError
from a2c.cli.sweep import combinations, read_axes


def names(*varied, seeds=None):
    return list(combinations(read_axes(varied, seeds)))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("lr=3e-4, 1e-3", [3e-4, 1e-3]),
        ("seed=7,1-3", [7, 1, 2, 3]),
        ("--recurrent-policy=False,true", [False, True]),
        ("init_from=none,a=b", [None, "a=b"]),
        ('env-kwargs={"a": [1, 2], "b": "},"},{}', [{"a": [1, 2], "b": "},"}, {}]),
        ('env-wrapper=none,a:B {"x": 1, "y": 2}', [(), ('a:B {"x": 1, "y": 2}',)]),
        ('env-wrapper=["a:B", "c:D"],a:B', [("a:B", "c:D"), ("a:B",)]),
        ('info-keys="a,b",c', [("a", "b"), ("c",)]),
    ],
)
def test_values_are_split_at_commas_outside_json(text, values):
    assert list(read_axes([text], None).values()) == [values]


def test_a_folders_name_depends_only_on_its_own_values():
    first = names("lr=1e-3", "env-name=A", seeds="1")
    assert first == ["env_name=A,lr=0.001,seed=1"]
    assert first[0] in names("env_name=B,A", "lr=0.1,0.001", seeds="1-2")


def test_names_are_safe_and_distinct_whatever_the_values():
    odd = ["a/b", "a_b", "a:b", "A_b", "../..", "é", "ü", "$(x)", "x" * 300, "x" * 301]
    long = [f"{name}={'y' * 99}" for name in ("objective", "init_from", "encoder_from")]
    found = names("env_name=" + ",".join(odd), *long, seeds="1,2")
    assert len({name.lower() for name in found}) == 20
    assert all(re.fullmatch(r"env_name=[\w.,=+-]{1,200}", name, re.ASCII) for name in found)


@pytest.mark.parametrize(
    ("varied", "seeds", "message"),
    [
        (["lr"], None, "a setting and its values"),
        (["lr=1,"], None, "--lr must be a number"),
        (["lr=1e-3,0.001"], None, "0.001 twice"),
        (["learning-rate=1"], None, "Use lr"),
        (["seed=1"], "2", "varied twice"),
        (["log-dir=a,b"], None, "cannot vary"),
        (['env-name="a'], None, "not valid JSON"),
        ([], "5-1", "backwards"),
        ([], "1-1000000000000", "10,000 runs"),
        (["lr=1,2"], "1-6000", "10,000 runs"),
    ],
)
def test_a_bad_grid_is_refused(varied, seeds, message):
    with pytest.raises(UsageError, match=message):
        read_axes(varied, seeds)
