"""Advice for a synthetic hospital, and the coefficients of the model that it chooses.

python examples/advise_from_python.py

It takes the synthetic cohorts, so it needs no download. Leave `cohorts` out to take the real ones.
"""

from pathlib import Path

import fedbench

advice = fedbench.advise(Path(__file__).with_name("hospital.csv"), cohorts="prostate-synthetic")
print(advice)
print(advice.coefficients[["term", "coefficient", "data"]].to_string(index=False))
