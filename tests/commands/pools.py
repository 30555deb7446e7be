"""Pools with known labels, and a labeller for them."""

import numpy as np
import pandas as pd

from tests.helpers import rpb


def flip(answers, where):
    return np.where(where, np.where(answers == "yes", "no", "yes"), answers)


def make_pool(n=4000, lost=0.01, won=0.01, seed=0):
    """A frame without labels, and the labels. "new" loses and wins these parts of the rows."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(["no", "yes"], n)
    draw = rng.random(n)
    columns = {
        "ticket": [f"T{number}" for number in rng.permutation(n)],
        "amount": rng.normal(size=n).round(5),
        "town": rng.choice(["Köln", "Lyon", "=1+1"], n),
        "old": flip(truth, (draw < won) | (draw > 0.95)),
        "new": flip(truth, ((draw >= won) & (draw < won + lost)) | (draw > 0.95)),
    }
    return pd.DataFrame(columns), truth


def labels_at(truth, rows):
    labels = np.full(len(truth), None, object)
    labels[rows] = np.asarray(truth)[rows]
    return labels


def read_sheet(path):
    return pd.read_csv(path, dtype={"label": object}, keep_default_na=False)


def fill_in(path, truth, count=None):
    """The file to label as a frame, with its first labels entered."""
    sheet = read_sheet(path)
    sheet.loc[sheet.index[:count], "label"] = np.asarray(truth)[sheet.row[:count]]
    return sheet


def compare(*flags):
    """The command on pool.csv in the current folder."""
    return rpb("compare", "--workdir=c", "--dataset=pool.csv", "--old=old", "--new=new", *flags)
