"""Synthetic DICOM series with the headers of a Hyperfine Swoop, or of a 3 T scanner."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import EnhancedMRImageStorage, ExplicitVRLittleEndian, MRImageStorage, generate_uid

HYPERFINE = {
    "Manufacturer": "Hyperfine",
    "ManufacturerModelName": "swoop",
    "DeviceSerialNumber": "HG00000001",
    "SoftwareVersions": "rc8.6.0",
    "MagneticFieldStrength": 0.064,
    "ImagingFrequency": 2.703,
    "InstitutionName": "Site A",
    "SeriesDescription": "T2 (AXI)",
    "ImageType": ["ORIGINAL", "PRIMARY", "T2", "NONE"],
    "EchoTime": 160.96,
    "RepetitionTime": 2000,
    "FlipAngle": 90,
}
HIGH_FIELD = {  # pass as **HIGH_FIELD
    "Manufacturer": "GE MEDICAL SYSTEMS",
    "ManufacturerModelName": "SIGNA Premier",
    "DeviceSerialNumber": "GE00000001",
    "SoftwareVersions": "RX29.1",
    "MagneticFieldStrength": 3,
    "ImagingFrequency": 127.765,
    "SeriesDescription": "Sag_CUBE_T2",
    "ImageType": ["ORIGINAL", "PRIMARY", "OTHER"],
    "EchoTime": 60,
    "RepetitionTime": 3200,
}


def write_dicom_series(
    directory, volume, patient_id, scan_date, *, birth_date="", multi_frame=False, **elements
):
    """Write `volume` as one T2w series into `directory`, and return the files' paths.

    Dates are `date`s or ISO text. `elements` are DICOM keywords that replace those of `HYPERFINE`,
    such as PatientSex="M" or **HIGH_FIELD. Slices lie across the coarsest axis, in array order.
    Intensities are kept if they are integers up to 4095, and otherwise scaled to that range.
    Equal arguments give equal UIDs, so a repeated scan needs another SeriesNumber.
    """
    spacing = volume.grid.spacing
    slice_axis = 2 - spacing.round(3)[::-1].argmax()
    row_axis, column_axis = (axis for axis in range(3) if axis != slice_axis)
    affine = np.diag([-1, -1, 1, 1]) @ volume.affine  # DICOM is LPS
    frames = np.clip(volume.data, 0, None).transpose(slice_axis, column_axis, row_axis)
    if frames.max() > 4095 or (frames % 1).any():
        frames = frames * (4095 / frames.max())
    frames = frames.round().astype("<u2")
    positions = [_format(affine[:3, 3] + i * affine[:3, slice_axis]) for i in range(len(frames))]
    orientation = _format(
        np.concatenate([affine[:3, axis] / spacing[axis] for axis in (row_axis, column_axis)])
    )
    measures = {
        "PixelSpacing": _format(spacing[[column_axis, row_axis]]),
        "SliceThickness": f"{spacing[slice_axis]:.6f}",
    }
    scan_date, birth_date = (str(each).replace("-", "") for each in (scan_date, birth_date))
    fields = {
        "SpecificCharacterSet": "ISO_IR 192",
        "Modality": "MR",
        "MRAcquisitionType": "3D",
        "PatientPosition": "HFS",
        "PatientID": patient_id,
        "PatientName": "Synthetic^Testchild",
        "PatientBirthDate": birth_date,
        "PatientSex": "F",
        "StudyDate": scan_date,
        "StudyTime": "100000",
        "SeriesNumber": 1,
        **HYPERFINE,
        **elements,
    }
    study_uid = generate_uid(entropy_srcs=[patient_id, scan_date, fields["DeviceSerialNumber"]])
    series_uid = generate_uid(entropy_srcs=[repr(fields), repr(orientation)])
    dataset = _make_dataset(
        SOPClassUID=EnhancedMRImageStorage if multi_frame else MRImageStorage,
        Rows=frames.shape[1],
        Columns=frames.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=0,
        **{"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid} | fields,
    )
    if multi_frame:
        instances = [
            _make_frame_fields(positions, orientation, measures) | {"PixelData": frames.tobytes()}
        ]
    else:
        instances = [
            measures
            | {"ImageOrientationPatient": orientation, "ImagePositionPatient": position}
            | {"PixelData": frame.tobytes()}
            for frame, position in zip(frames, positions, strict=True)
        ]
    Path(directory).mkdir(parents=True, exist_ok=True)
    paths = []
    for number, instance in enumerate(instances, 1):
        dataset.update(
            instance | {"InstanceNumber": number, "SOPInstanceUID": f"{series_uid[:56]}.{number}"}
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        paths.append(Path(directory, f"{series_uid[-10:]}-{number:03d}.dcm"))
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def _make_frame_fields(positions, orientation, measures):
    shared = _make_dataset(
        PlaneOrientationSequence=[_make_dataset(ImageOrientationPatient=orientation)],
        PixelMeasuresSequence=[_make_dataset(**measures)],
    )
    frames = [
        _make_dataset(
            FrameContentSequence=[
                _make_dataset(
                    StackID="1", InStackPositionNumber=number, DimensionIndexValues=[1, number]
                )
            ],
            PlanePositionSequence=[_make_dataset(ImagePositionPatient=position)],
        )
        for number, position in enumerate(positions, 1)
    ]
    return {
        "NumberOfFrames": len(frames),
        "DimensionIndexSequence": [
            _make_dataset(DimensionIndexPointer=tag, FunctionalGroupPointer=0x00209111)
            for tag in (0x00209056, 0x00209057)
        ],
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": frames,
    }


def _make_dataset(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def _format(numbers):
    return [f"{number:.6f}" for number in numbers]
