"""Generated studies as one frame with a column for the site, and their final fits."""

import numpy as np
import pandas as pd
from scipy.special import expit

import fedbench
from fedbench.outcomes import Binary


def patients(sizes=(200, 150, 100), seed=0):
    """Return patients with an age, a sodium and a treatment, whose risk differs by site."""
    random, size = np.random.default_rng(seed), sum(sizes)
    site = np.repeat(np.arange(len(sizes)), sizes)
    frame = pd.DataFrame({"site": [f"site{number}" for number in site], "age": random.normal(60, 10, size)})
    frame = frame.assign(sodium=random.normal(139, 3, size), treated=random.integers(2, size=size) * 1.0)
    risk = expit((frame["age"] - 60) / 12 - (frame["sodium"] - 139) / 5 + 0.3 * site - 1.2)
    return frame.assign(label=(random.random(size) < risk) * 1)


def federation_of(frame, outcome=None):
    """Return the benchmark of a frame with the column `site`, and perhaps `patient`. Levels are in sorted order."""
    outcome = outcome or Binary()
    features = frame.drop(columns=["site", "patient", *(one.name for one in outcome.columns)], errors="ignore")
    columns = []
    for name, values in features.items():
        levels = () if values.dtype.kind in "if" else tuple(sorted(values.dropna().unique()))
        columns.append(fedbench.Column(name, "categorical" if levels else "numeric", levels, "", values.hasnans))
        frame = frame.assign(**{name: pd.Categorical(values, levels) if levels else values * 1.0})
    sites = {site: own.drop(columns="site").reset_index(drop=True) for site, own in frame.groupby("site")}
    ids = {site: own.pop("patient").to_numpy() for site, own in sites.items()} if "patient" in frame else None
    card = fedbench.Card("made-up", "Made up", "", "", "", {site: fedbench.SiloCard(site) for site in sites}, (), True)
    dataset = fedbench.TabularDataset(card, sites, dict.fromkeys(sites, tuple(columns)), None, ids, outcome)
    return fedbench.federation(dataset)


def with_site_terms(frame, columns):
    return pd.concat([frame[columns], pd.get_dummies(frame["site"])], axis=1).astype(float)
