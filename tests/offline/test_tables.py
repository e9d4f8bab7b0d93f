"""A table gives the same transitions however it was saved, or a message that names what is wrong."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qfleet
from qfleet.replay_server.tables.transitions import Columns, read

CLEAN = """obs_0,obs_1,action,reward,next_obs_0,next_obs_1,terminated,episode
0.5,10,left,-1.25,1.5,20,false,7
1.5,20,right,2,2.5,30,true,7
0.25,-3e2,left,0,0.5,10,false,8
"""
LOG = """when,user,level,offer,spent
2024-01-02 10:00:00,b,5,none,0
2024-01-10 09:00:00,a,3,,
2024-01-01 10:00:00,a,1,coupon,1
2024-01-02 09:00:00,a,2,none,2
2024-01-03 10:00:00,b,6,,
"""
LOG_COLUMNS = Columns(["level"], "offer", "spent", "user", "when", "truncated")


def read_text(text, columns=Columns(), encoding="utf-8"):  # noqa: B008
    Path("t[1].csv").write_bytes(text.encode(encoding))
    return read("t[1].csv", columns)


def test_a_clean_table_is_read_as_written():
    table = read_text(CLEAN)
    assert (table.features, table.action_values) == (("obs_0", "obs_1"), ("left", "right"))
    due = [[0.5, 10], [1.5, 20], [0.25, -300]], [0, 1, 0], [-1.25, 2, 0], [[1.5, 20], [1.5, 20], [0.5, 10]]
    np.testing.assert_equal(table[:7], (*due, [False, True, False], [False] * 3, [0, 0, 1]))


SAVED = {
    "mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "capitals": lambda text: text.upper().replace("LEFT", "left").replace("RIGHT", "right"),
    "empty rows": lambda text: text.replace("7\n", "7\n\n,,,,,,,\n") + "\n\n",
    "empty rows first": lambda text: "\n,,,,,,,\n" + text,
    "empty columns": lambda text: text.replace("\n", ",,\n"),
    "spaces": lambda text: text.replace(",", ", "),
    "quotes": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()),
    "ones": lambda text: text.replace("true", "1").replace("false", "0"),
    "nothing after an end": lambda text: text.replace("2.5,30", ","),
    "other order": lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines()),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_gives_the_same_transitions(way):
    found, due = read_text(SAVED[way](CLEAN)), read_text(CLEAN)
    np.testing.assert_equal((found[:7], found.action_values), (due[:7], due.action_values))


def test_parquet_frames_and_arrays_give_the_same_transitions():
    due, frame = read_text(CLEAN), pl.read_csv(CLEAN.encode())
    frame.write_parquet("t.parquet")
    arrays = {name: frame[name].to_numpy() for name in ("action", "reward", "terminated", "episode")}
    arrays |= {"obs": frame["obs_0", "obs_1"].to_numpy(), "next_obs": frame["next_obs_0", "next_obs_1"].to_numpy()}
    pandas = pd.read_csv("t[1].csv")
    for data in ("t.parquet", frame, frame.lazy(), pandas, pandas.astype({"action": "category"}), arrays):
        np.testing.assert_equal(read(data, Columns())[:-1], due[:-1])


@pytest.mark.parametrize(
    ("left", "right", "due"),
    [
        ("10", "9", (9, 10)),
        ("1.0", "-1", (-1, 1)),
        ("0.5", "1", (0.5, 1)),
        ("TRUE", "false", (False, True)),
        ("NA", "None", ("NA", "None")),
        ("=1+1", "é", ("=1+1", "é")),
    ],
)
def test_actions_keep_their_own_values(left, right, due):
    values = read_text(CLEAN.replace("left", left).replace("right", right)).action_values
    assert values == due and type(values[0]) is type(due[0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reward", "rewrd", "no column 'reward' in its header, row 1. Did you mean 'rewrd'"),
        ("next_obs_1", "other", "no column 'next_obs_1'"),
        (",obs_1", ",other", "no column 'obs_1'"),
        ("episode", "Reward", "2 columns named"),
        ("-1.25", "", "row 2: reward is blank"),
        ("7\n0.25", "7\n\n\nn/a", "row 6: obs_0 holds 'n/a'"),
        ("-3e2", "inf", "row 4: obs_1 holds 'inf'"),
        ("-3e2", "NaN", "row 4: obs_1 holds 'NaN'"),
        ("-3e2", '"1,234"', "row 4.*thousands or decimals"),
        ("-3e2", '"1,5"', "row 4.*decimal mark"),
        ("true", "2", "row 3: terminated"),
        ("right", "", "row 3: action is blank"),
        ("right", "Left", "other rows spell it"),
        ("true,7", "true,7,9", "row 3 has 9 cells"),
        (",10,false,8\n", "", "row 4.* is blank"),
        ("right", '"right', "quotation mark"),
        ("obs_0,obs_1,a", "My data\nobs_0,obs_1,a", "header"),
        (CLEAN, CLEAN.partition("\n")[0], "no rows"),
        (CLEAN, "", "no rows"),
    ],
)
def test_what_is_wrong_is_named_with_its_row(old, new, message):
    with pytest.raises(qfleet.UsageError, match=message):
        read_text(CLEAN.replace(old, new, 1))


def test_a_word_among_numbered_actions_is_named():
    with pytest.raises(qfleet.UsageError, match="row 3: action holds 'right'"):
        read_text(CLEAN.replace("left", "1"))


@pytest.mark.parametrize(
    ("encoding", "text"), [("utf-16", CLEAN), ("cp1252", CLEAN + "1,1,left,1,1,1,0,1\n" * 900 + "1,1,é,1,1,1,0,1")]
)
def test_another_encoding_is_refused(encoding, text):
    with pytest.raises(qfleet.UsageError, match="UTF-8"):
        read_text(text, encoding=encoding)


def test_a_log_is_put_in_order_and_gives_the_next_observations():
    table = read_text(LOG, LOG_COLUMNS)
    assert table.action_values == ("coupon", "none")
    np.testing.assert_equal(
        table[:7], ([[5], [1], [2]], [1, 0, 1], [0, 1, 2], [[6], [2], [3]], [0] * 3, [1, 0, 1], [0, 1, 1])
    )


@given(
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=6),
    seed=st.integers(0, 99),
    kind=st.sampled_from(["terminal", "truncated"]),
)
def test_no_transition_of_a_shuffled_log_crosses_an_episode(lengths, seed, kind):
    steps = [(episode, step) for episode, length in enumerate([2, *lengths]) for step in range(length)]
    times = [datetime.datetime(2024, 1, 1) + datetime.timedelta(hours=9 * step) for _, step in steps]
    log = pl.DataFrame(steps, ["who", "step"], orient="row").with_columns(action=0, reward=1, at=pl.Series(times))
    table = read(
        log.sample(fraction=1, shuffle=True, seed=seed),
        Columns(["who", "step"], episode="who", time="at", last_row=kind),
    )
    found = {
        (*now, *later, ended)
        for now, later, ended in zip(table.observations, table.next_observations, table.terminated, strict=True)
    }
    going = {(e, t, e, t + 1, False) for e, t in steps if (e, t + 1) in steps}
    ended = {(e, t, e, t, True) for e, t in steps if (e, t + 1) not in steps and kind == "terminal"}
    assert found == going | ended and len(table.actions) == len(found)


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (LOG, {"last_row": None}, "--last-row terminal if"),
        (LOG, {"last_row": "terminated"}, "Did you mean 'terminal'"),
        (LOG, {"last_row": "terminal"}, "row 3: spent is blank"),
        (LOG, {"last_row": "terminal", "episode": None}, "needs --episode"),
        (LOG.replace("level", "level,next_level").replace(",a,", ",a,0,").replace(",b,", ",b,0,"), {}, "has its next"),
        (LOG.replace(",b,6", ",B,6"), {}, "row 6: user holds 'B'"),
        (LOG.replace(",", ";").replace(";2\n", ";1.200\n"), {}, "row 5.*thousands"),
        (LOG, {"obs": []}, "--obs"),
        (LOG, {"obs": ["*"]}, "not known before the decision"),
        (LOG.replace("2024-01-02 09", "2024-01-01 10"), {}, "row 4.*as row 5 does"),
        (LOG.replace("2024-01-02 10", "02/01/2024 10"), {}, "row 2: when holds"),
    ],
)
def test_an_unclear_log_is_refused(text, changes, message):
    with pytest.raises(qfleet.UsageError, match=message):
        read_text(text, LOG_COLUMNS._replace(**changes))
