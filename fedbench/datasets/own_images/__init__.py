"""A user's own images, in nnU-Net's raw layout. nnU-Net is imported only when one is read."""
