"""A study as a scanner exports it: a file for each slice, with shuffled names, and more series than are needed."""

import numpy as np
import pydicom
from pydicom.uid import EnhancedMRImageStorage, ImplicitVRLittleEndian, MRImageStorage, generate_uid

IDENTIFYING = {"PatientName": "Quixote^Alonso", "PatientID": "MRN4711", "InstitutionName": "Mancha General"}


def write_study(folder, t2w, adc, hbv):
    """Each scan is (voxels, grid). Returns each series' files by its number, in the order of their positions."""
    folder.mkdir(parents=True)
    study, names = generate_uid(), iter(np.random.default_rng(0).permutation(2000))
    sagittal = type(t2w[1])(t2w[0][:3].shape, t2w[1].spacing, direction=(0, 0, -1, 1, 0, 0, 0, -1, 0))
    series = {
        2: ("t2_tse_sag", "M", [((t2w[0][:3], sagittal), None)]),
        4: ("t2_tse_tra", "M", [(t2w, None)]),
        5: ("t1_vibe_tra", "M", [((t2w[0][:2], t2w[1]), None)]),
        6: ("ep2d_diff_tra", "TRACEW", [(adc, 50), (adc, 800), (hbv, 1400)]),
        7: ("ep2d_diff_tra_ADC", "ADC", [(adc, None)]),
        8: ("ep2d_diff_tra_eADC", "EADC", [(hbv, None)]),
    }
    files = {}
    for number, (description, kind, stacks) in series.items():
        own, files[number] = generate_uid(), []
        for (voxels, grid), b_value, position in ((*stack, z) for stack in stacks for z in range(len(stack[0][0]))):
            header = pydicom.Dataset()
            header.update(
                IDENTIFYING | {"Modality": "MR", "SOPClassUID": MRImageStorage, "SOPInstanceUID": generate_uid()}
            )
            header.update({"StudyInstanceUID": study, "SeriesInstanceUID": own, "SeriesNumber": number})
            header.SeriesDescription, header.ImageType = description, ["ORIGINAL", "PRIMARY", kind]
            header.ImagePositionPatient = [f"{value:.7f}" for value in grid.positions(np.array([0, 0, position]))]
            header.ImageOrientationPatient = [f"{one:.12f}" for one in np.reshape(grid.direction, (3, 3)).T[:2].ravel()]
            header.PixelSpacing = [f"{step:.12f}" for step in grid.spacing[1::-1]]
            # Each slice has a scale of its own, as Philips writes them.
            header.RescaleSlope, header.RescaleIntercept = 0.5, -position
            stored = ((voxels[position].astype(int) + position) * 2).astype(np.uint16)
            header.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
            if b_value is not None:
                header.private_block(0x19, "SIEMENS MR HEADER", create=True).add_new(0x0C, "IS", b_value)
            header.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
            files[number].append(folder / f"IM{next(names):05}")
            header.save_as(files[number][-1], enforce_file_format=True)
    (folder / "README.txt").write_text("Open the viewer.")
    return files


def edit(paths, **tags):
    for path in paths:
        (header := pydicom.dcmread(path)).update(tags)
        header.save_as(path)


def _item(**tags):
    (item := pydicom.Dataset()).update(tags)
    return item


def make_enhanced(paths):
    """Replace classic files of one series by one enhanced file, with its frames shuffled. Returns its path."""
    slices = [pydicom.dcmread(path) for path in np.random.default_rng(0).permutation(paths)]
    whole, pixels, groups = pydicom.dcmread(paths[0]), np.stack([one.pixel_array for one in slices]), []
    for one in slices:
        group = _item(
            PlanePositionSequence=[_item(ImagePositionPatient=one.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                _item(RescaleSlope=one.RescaleSlope, RescaleIntercept=one.RescaleIntercept)
            ],
            MRImageFrameTypeSequence=[_item(FrameType=one.ImageType)],
        )
        if (0x19, 0x100C) in one:
            group.MRDiffusionSequence = [_item(DiffusionBValue=float(one[0x19, 0x100C].value))]
        groups.append(group)
    shared = _item(
        PlaneOrientationSequence=[_item(ImageOrientationPatient=whole.ImageOrientationPatient)],
        PixelMeasuresSequence=[_item(PixelSpacing=whole.PixelSpacing)],
    )
    for name in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "RescaleSlope", "RescaleIntercept"):
        del whole[name]
    whole.remove_private_tags()
    whole.update({"SOPClassUID": EnhancedMRImageStorage, "ImageType": ["MIXED", "PRIMARY"]})
    whole.SharedFunctionalGroupsSequence, whole.PerFrameFunctionalGroupsSequence = [shared], groups
    whole.set_pixel_data(pixels, "MONOCHROME2", 16)
    for path in paths:
        path.unlink()
    whole.save_as(paths[0], enforce_file_format=True)
    return paths[0]
