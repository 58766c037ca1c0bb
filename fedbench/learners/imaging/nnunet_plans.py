"""Between fedbench and nnU-Net's planner and `plans.json`."""

import contextlib
import copy
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from nnunetv2.experiment_planning.experiment_planners import default_experiment_planner as stock
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import Tensor

from fedbench.learners.imaging.fingerprint import summarize
from fedbench.learners.imaging.plans import Plan
from fedbench.outcomes.segmentation import Segmentation
from fedbench.utils.errors import FedbenchError

CONFIGURATION = "3d_fullres"
DATASET: dict[str, Any] = {
    "channel_names": {"0": "T2W", "1": "ADC", "2": "HBV"},
    "labels": {"background": 0, "lesion": 1},
    "file_ending": ".nii.gz",
}
NETWORK = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
_NAME = "Dataset500_fedbench"


@dataclass(frozen=True)
class Blueprint:
    """nnU-Net's `plans.json` and `dataset.json`, and the configuration that is trained."""

    plans: dict[str, Any]
    dataset: dict[str, Any]
    configuration: str = CONFIGURATION

    def __post_init__(self) -> None:
        # nnU-Net imports and calls whatever a plan names, and a plan may come from a stranger.
        network = self.own["architecture"]
        named = [network["arch_kwargs"][key] for key in network["_kw_requires_import"]]
        if network["network_class_name"] != NETWORK or not all(name is None or name in _LAYERS for name in named):
            raise FedbenchError("The plan names another network than nnU-Net's plain U-Net.")

    @property
    def own(self) -> dict[str, Any]:
        return self.plans["configurations"][self.configuration]

    @property
    def contours(self) -> Segmentation:
        return Segmentation(tuple(sorted(self.dataset["labels"], key=self.dataset["labels"].get)), distances=True)

    def text(self) -> str:
        return json.dumps(vars(self), default=lambda value: value.tolist())

    def resized(self, plan: Plan) -> "Blueprint":
        changed = copy.deepcopy(self)
        changed.own.update(patch_size=list(plan.patch), batch_size=plan.batch_size)
        return changed


_LAYERS = {"torch.nn.LeakyReLU"} | {
    f"torch.nn.modules.{layer}{axes}d" for layer in ("conv.Conv", "instancenorm.InstanceNorm") for axes in (2, 3)
}


class _Planner(stock.ExperimentPlanner):
    """nnU-Net's planner with its defaults for an 8 GB GPU. Its own constructor would look for images on disk."""

    def __init__(
        self,
        dataset: Mapping[str, Any] = DATASET,
        fingerprint: Mapping[str, Any] | None = None,
        reader: str = "SimpleITKIO",
    ) -> None:
        from dynamic_network_architectures.architectures.unet import PlainConvUNet

        self.dataset_json, self._reader = dict(dataset), reader
        self.dataset_fingerprint = fingerprint or {"median_relative_size_after_cropping": 1.0}
        self.dataset_name, self.raw_dataset_folder, self.plans_identifier = _NAME, "", "fedbenchPlans"
        self.preprocessor_name, self.suppress_transpose, self.overwrite_target_spacing = (
            "DefaultPreprocessor",
            False,
            None,
        )
        self.anisotropy_threshold, self.lowres_creation_threshold = stock.ANISO_THRESHOLD, 0.25
        self.UNet_class = PlainConvUNet
        self.UNet_base_num_features, self.UNet_max_features_2d, self.UNet_max_features_3d = 32, 512, 320
        self.UNet_blocks_per_stage_encoder = self.UNet_blocks_per_stage_decoder = (2,) * 14
        self.UNet_featuremap_min_edge_length = 4
        self.UNet_reference_val_2d, self.UNet_reference_val_3d = 85_000_000, 560_000_000
        self.UNet_vram_target_GB = self.UNet_reference_val_corresp_GB = 8
        self.UNet_reference_val_corresp_bs_2d, self.UNet_reference_val_corresp_bs_3d = 12, 2
        self.UNet_min_batch_size, self.max_dataset_covered = 2, 0.05

    def determine_reader_writer(self) -> type:
        return type(self._reader, (), {})

    def save_plans(self, plans: dict[str, Any]) -> None:
        pass

    @staticmethod
    def static_estimate_VRAM_usage(patch: Sequence[int], channels: int, classes: int, *architecture: Any) -> int:
        # The stock one allocates the network, and fails where nnUNet_n_proc_DA is 0.
        name, settings, imports = architecture
        with torch.device("meta"):
            network = get_network_from_plans(name, settings, imports, channels, classes, allow_init=False)
        return network.compute_conv_feature_map_size(patch)


def planned(
    fingerprint: Mapping[str, Any],
    dataset: Mapping[str, Any],
    reader: str,
    configuration: str | None = None,
    keep_axes: bool = False,
) -> Blueprint:
    """What the stock planner makes of this fingerprint. By default, volumes get `3d_fullres` and flat images `2d`."""
    planner = _Planner({**dataset, "numTraining": len(fingerprint["spacings"])}, fingerprint, reader)
    planner.suppress_transpose = keep_axes
    # On its way, the planner copies a file between the folders that its environment variables name.
    with (
        mock.patch.multiple(stock, shutil=mock.DEFAULT, nnUNet_preprocessed=""),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        plans = planner.plan_experiment()
    wanted = configuration or (CONFIGURATION if CONFIGURATION in plans["configurations"] else "2d")
    if wanted not in plans["configurations"] or wanted not in ("2d", CONFIGURATION):
        raise FedbenchError(f"The configuration must be 2d, or for volumes {CONFIGURATION}. It is {wanted!r}.")
    plans |= {
        "configurations": {wanted: plans["configurations"][wanted]},
        "experiment_planner_used": "ExperimentPlanner",
    }
    return Blueprint(**json.loads(Blueprint(plans, planner.dataset_json, wanted).text()))


def plan_from(survey: Tensor | None) -> tuple[Plan, bool]:
    """Return the plan for studies on one grid, whose histograms add up to `survey`, and whether Dice is per batch."""
    if survey is None:
        raise FedbenchError("An nnU-Net without a plan needs the silos' fingerprints.")
    cases, shape, spacing = summarize(survey)
    fingerprint = {
        "spacings": [spacing] * cases,
        "shapes_after_crop": [shape] * cases,
        "median_relative_size_after_cropping": 1.0,
        "foreground_intensity_properties_per_channel": {},
    }
    own = planned(fingerprint, DATASET, "SimpleITKIO", CONFIGURATION, keep_axes=True).own
    return plan_in(own), own["batch_dice"]


def plan_in(configuration: dict[str, Any]) -> Plan:
    network = configuration["architecture"]["arch_kwargs"]

    def frozen(values: Any) -> Any:
        return tuple(map(frozen, values)) if np.ndim(values) else int(values)

    stages = (frozen(network[key]) for key in ("features_per_stage", "kernel_sizes", "strides"))
    return Plan(frozen(configuration["patch_size"]), int(configuration["batch_size"]), *stages)


def plans_json(plan: Plan, spacing: Sequence[float] = (1.0, 1.0, 1.0), batch_dice: bool = True) -> dict[str, Any]:
    """`spacing` matters only to nnU-Net's own preprocessing."""
    stages, planner = len(plan.features), _Planner()
    resample_data, data_settings, resample_mask, mask_settings = planner.determine_resampling()
    resample_maps, map_settings = planner.determine_segmentation_softmax_export_fn()
    schemes, masked = planner.determine_normalization_scheme_and_whether_mask_is_used_for_norm()
    network = {
        "n_stages": stages,
        "features_per_stage": list(plan.features),
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": [list(kernel) for kernel in plan.kernels],
        "strides": [list(stride) for stride in plan.strides],
        "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [2] * (stages - 1),
        "conv_bias": True,
        "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    configuration = {
        "data_identifier": f"fedbenchPlans_{CONFIGURATION}",
        "preprocessor_name": planner.preprocessor_name,
        "batch_size": plan.batch_size,
        "patch_size": list(plan.patch),
        "spacing": list(spacing),
        "normalization_schemes": schemes,
        "use_mask_for_norm": masked,
        "resampling_fn_data": resample_data.__name__,
        "resampling_fn_data_kwargs": data_settings,
        "resampling_fn_seg": resample_mask.__name__,
        "resampling_fn_seg_kwargs": mask_settings,
        "resampling_fn_probabilities": resample_maps.__name__,
        "resampling_fn_probabilities_kwargs": map_settings,
        "architecture": {
            "network_class_name": NETWORK,
            "arch_kwargs": network,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
        "batch_dice": batch_dice,
    }
    return {
        "dataset_name": _NAME,
        "plans_name": "fedbenchPlans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {channel: {} for channel in DATASET["channel_names"]},
        "configurations": {CONFIGURATION: configuration},
    }
