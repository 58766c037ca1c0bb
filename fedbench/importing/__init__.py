"""Users' own data: their tables, images and DICOM studies."""
