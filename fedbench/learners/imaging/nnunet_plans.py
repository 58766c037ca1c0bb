"""Between a `Plan` and nnU-Net's planner and `plans.json`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import Tensor

from fedbench.errors import FedbenchError
from fedbench.learners.imaging.fingerprint import summarize
from fedbench.learners.imaging.plans import Plan

CONFIGURATION = "3d_fullres"
DATASET: dict[str, Any] = {
    "channel_names": {"0": "T2W", "1": "ADC", "2": "HBV"},
    "labels": {"background": 0, "lesion": 1},
    "file_ending": ".nii.gz",
}
NETWORK = "dynamic_network_architectures.architectures.unet.PlainConvUNet"


class _Planner(ExperimentPlanner):
    """nnU-Net's planner with its defaults for an 8 GB GPU. Its own constructor would look for images on disk."""

    def __init__(self) -> None:
        from dynamic_network_architectures.architectures.unet import PlainConvUNet

        self.dataset_json, self.dataset_fingerprint = DATASET, {"median_relative_size_after_cropping": 1.0}
        self.preprocessor_name = "DefaultPreprocessor"
        self.UNet_class = PlainConvUNet
        self.UNet_base_num_features, self.UNet_max_features_3d = 32, 320
        self.UNet_blocks_per_stage_encoder = self.UNet_blocks_per_stage_decoder = (2,) * 14
        self.UNet_featuremap_min_edge_length = 4
        self.UNet_reference_val_3d = 560_000_000
        self.UNet_vram_target_GB = self.UNet_reference_val_corresp_GB = 8
        self.UNet_reference_val_corresp_bs_3d = self.UNet_min_batch_size = 2
        self.max_dataset_covered = 0.05

    @staticmethod
    def static_estimate_VRAM_usage(patch: Sequence[int], channels: int, classes: int, *architecture: Any) -> int:
        # The stock one allocates the network, and fails where nnUNet_n_proc_DA is 0.
        name, settings, imports = architecture
        with torch.device("meta"):
            network = get_network_from_plans(name, settings, imports, channels, classes, allow_init=False)
        return network.compute_conv_feature_map_size(patch)


def plan_from(survey: Tensor | None) -> Plan:
    """What nnU-Net plans for the silos whose fingerprints add up to `survey`."""
    if survey is None:
        raise FedbenchError("An nnU-Net without a plan needs the silos' fingerprints.")
    cases, shape, spacing = summarize(survey)
    return plan_in(_Planner().get_plans_for_configuration(spacing, shape, "", float(shape.prod() * cases), {}))


def plan_in(configuration: dict[str, Any]) -> Plan:
    network = configuration["architecture"]["arch_kwargs"]

    def frozen(values: Any) -> Any:
        return tuple(map(frozen, values)) if np.ndim(values) else int(values)

    stages = (frozen(network[key]) for key in ("features_per_stage", "kernel_sizes", "strides"))
    return Plan(frozen(configuration["patch_size"]), int(configuration["batch_size"]), *stages)


def plans_json(plan: Plan, spacing: Sequence[float] = (1.0, 1.0, 1.0)) -> dict[str, Any]:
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
        "batch_dice": True,
    }
    return {
        "dataset_name": "Dataset500_fedbench",
        "plans_name": "fedbenchPlans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {channel: {} for channel in DATASET["channel_names"]},
        "configurations": {CONFIGURATION: configuration},
    }
