"""A user's script over the public API. It writes into the working folder, and prints what it found as JSON."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.naive_bayes import GaussianNB

import fedbench
from fedbench import adapters
from fedbench.metrics import lesion
from fedbench.strategies import FedProx

NAME = "prostate-synthetic"


def means(scores):
    chosen = scores[scores["metric"].isin(["auc", "brier"])]
    found = chosen.groupby(["method", "arm", "metric"], observed=True)["value"].mean()
    return {" ".join(key): value for key, value in found.items()}


def dataset():
    data = fedbench.load(NAME)
    first = next(iter(data))
    return {
        "patients": {silo: len(frame) for silo, frame in data.items()},
        "columns": [[column.name, column.kind, column.unit] for column in data.common_columns],
        "means": data.select(first)[first].mean().to_dict(),
        "synthetic": data.card.synthetic,
        "digest": data.digest(),
    }


def built_in_method():
    result = fedbench.run(NAME, FedProx(mu=0.1), settings={"rounds": 3, "trials": 2}, repeats=2, seed=5, out="run")
    manifest = result.manifest
    return {
        "scores": means(pd.read_parquet("run/scores.parquet")),
        "manifest": {key: manifest[key] for key in ("method", "settings", "seed", "repeats", "rounds", "bytes")},
        "splits": manifest["hashes"]["splits"],
        "keys of the manifest": dict.fromkeys(manifest),
        "columns of the standings": dict.fromkeys(result.standings),
        "rows of the standings": dict.fromkeys(result.standings["method"]),
    }


def method_file():
    path = Path(__file__).with_name("sampler.py")
    result = fedbench.run(NAME, path, settings={"rounds": 4, "jitter": 0.05}, repeats=2, references=False)
    return {"scores": means(result.scores), "bytes": result.manifest["bytes"]}


def template():
    path = fedbench.new_method("mine.py")
    result = fedbench.run(NAME, path, settings={"rounds": 1, "trials": 1}, repeats=1, references=False)
    return sorted(set(result.scores["arm"]))


def other_tools():
    frame = adapters.to_frame(NAME, repeat=1)
    x, y = adapters.SiloDataset(NAME, center=0, train=False)[0]
    fedbench.export(NAME, "export", repeats=1)
    return {
        "frame": [list(frame), int((frame["split"] == "test").sum())],
        "item": [x.tolist(), y.tolist()],
        "held out": [len(test) for _, test in adapters.LeaveSiloOut(frame["silo"]).split(frame)],
        "classifier": means(adapters.score_classifier(NAME, GaussianNB(), repeats=1)),
        "exported": len(pd.read_parquet("export/data/pooled-train.parquet")),
    }


def harmonized():
    rows = ["64;7,5;40;4;3+4", "71;12,1;55;5;4+4", "58;4,2;35;2;3+3", "66;5,9;61;3;3+3"]
    Path("hospital.csv").write_text("\n".join(["Age;PSA;Prostate volume;PI-RADS;Gleason", *rows]) + "\n")
    frame, _ = fedbench.harmonize("hospital.csv")
    return frame[["age", "psa", "volume", "pirads", "label"]].to_numpy(float).tolist()


def lesions():
    def case(name, confidence, positive, shift):
        found, mask = np.zeros((4, 12, 12), np.float32), np.zeros((4, 12, 12), np.uint8)
        found[1:3, 2 + shift : 6 + shift, 2:6] = confidence
        mask[1:3, 2:6, 2:6] = positive
        return name, found, mask

    cases = [case("hit", 0.9, 1, 1), case("miss", 0.4, 1, 6), case("false", 0.6, 0, 0), case("clear", 0, 0, 0)]
    lesion.write_metrics("metrics.json", lesion.score_cases(cases))
    cohort = lesion.read_metrics("metrics.json")
    return [cohort.auroc, cohort.ap, cohort.score, cohort.lesions, cohort.subset(["hit", "clear"]).score]


def mistake():
    try:
        fedbench.run(NAME, "no-such-method")
    except fedbench.FedbenchError as error:
        return "no-such-method" in str(error)


parts = (dataset, built_in_method, method_file, template, other_tools, harmonized, lesions, mistake)
print(json.dumps({part.__name__: part() for part in parts}, indent=1))
