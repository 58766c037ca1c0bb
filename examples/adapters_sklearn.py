"""scikit-learn on synthetic cohorts: leave each silo out, then set a classifier beside a federated method.

python examples/adapters_sklearn.py
"""

from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import fedbench
from fedbench.adapters import LeaveSiloOut, score_classifier, to_frame

BENCHMARK, REPEATS = "prostate-synthetic", 5

patients = to_frame(BENCHMARK)
splitter = LeaveSiloOut(patients["silo"])
model = make_pipeline(StandardScaler(), LogisticRegression())
x, y = patients[["age", "psa", "volume", "pirads"]], patients["label"]
print("AUC at the silo left out (synthetic data)")
for silo, auc in zip(splitter.names, cross_val_score(model, x, y, cv=splitter, scoring="roc_auc"), strict=True):
    print(f"{silo:4} {auc:.3f}")

tree = score_classifier(BENCHMARK, DecisionTreeClassifier(min_samples_leaf=20), repeats=REPEATS)
glore = fedbench.run(BENCHMARK, "glore", repeats=REPEATS, references=False).scores
print("\nMean AUC on the same splits (synthetic data)")
for scores in (tree, glore):
    print(scores.query("metric == 'auc'").groupby(["method", "arm"])["value"].mean().round(3).to_string(header=False))
