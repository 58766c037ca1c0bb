"""Published results beside ours. Each module has `reproduce(request, folder) -> Reproduction`."""
