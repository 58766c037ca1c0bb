"""What all datasets of scans share: volumes in space, studies by centre, and a fixed grid to bring them to."""
