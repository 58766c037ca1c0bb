import pytest

from fedbench import datasets


@pytest.fixture(scope="session")
def phantoms():
    pytest.importorskip("SimpleITK")
    return datasets.load("picai-phantom", cases=30, size=32)


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """The folder of an untrained network for prostate MRI."""
    pytest.importorskip("nnunetv2")
    import torch

    from fedbench.learners.imaging import SMALL_PLAN, NnUNet, TrainerSettings
    from fedbench.learners.imaging.nnunet_folder import write_model
    from fedbench.utils.randomness import Random

    model, folder = (
        NnUNet(SMALL_PLAN, TrainerSettings(mixed_precision=False), mirror=False).model(None, None, 1),
        tmp_path_factory.mktemp("saved") / "model",
    )
    folds = [(model, model.initial_weights(Random(torch.tensor(0), ("test",))))]
    write_model(folder, folds, (3.0, 2.0, 2.0), {"shape": (16, 32, 32)})
    return folder
