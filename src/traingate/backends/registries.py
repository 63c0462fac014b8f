"""Which registry an image's name points to."""

DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")


def split_registry(image: str) -> tuple[str | None, str]:
    """The registry, or None for Docker Hub, and the rest. By Docker's rule, it must look like a host."""
    first, slash, rest = image.partition("/")
    if slash and (first == "localhost" or "." in first or ":" in first):
        return None if first in DOCKER_HUB else first, rest
    return None, image
