"""A user's own images: nnU-Net's raw datasets, or plain pictures. nnU-Net is imported only when they are used."""
