"""A further reference, as a user would write it: the share of events among the nearest training patients."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin


class Nearest(ClassifierMixin, BaseEstimator):
    def __init__(self, count=15):
        self.count = count

    def fit(self, x, y):
        self.x_, self.y_ = np.asarray(x), np.asarray(y)
        return self

    def predict_proba(self, x):
        distances = np.linalg.norm(np.asarray(x)[:, None] - self.x_, axis=2)
        risks = self.y_[distances.argsort(1)[:, : self.count]].mean(1)
        return np.c_[1 - risks, risks]
