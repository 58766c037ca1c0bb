"""A training loop of your own, on one synthetic silo and on the pool, as it would be written for FLamby.

python examples/adapters_torch.py
"""

import torch
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader

from fedbench.adapters import SiloDataset

BENCHMARK = "prostate-synthetic"

torch.manual_seed(0)
for name, pooled in (("silo 0", False), ("pooled", True)):
    train = SiloDataset(BENCHMARK, center=0, train=True, pooled=pooled)
    test = SiloDataset(BENCHMARK, center=0, train=False, pooled=pooled)
    model = torch.nn.Linear(len(train.columns), 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        for x, y in DataLoader(train, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(x), y).backward()
            optimizer.step()
    print(f"{name}: AUC {roc_auc_score(test.y, model(test.x).detach()):.3f} on its test rows (synthetic data)")
