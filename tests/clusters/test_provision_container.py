"""Environments and data inside an image that has neither pip nor uv, on real Docker and Podman."""

import pytest

from tests.support.provision import REPORT, assert_provided, write_provided

pytestmark = pytest.mark.xdist_group("container")


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_an_environment_is_built_once_on_top_of_the_images_python(project, container_lab, engine):
    project.env |= container_lab
    project.write("site/inimage.py", "")
    project.write("site/beta.py", "raise ImportError('the locked one must come first')")
    project.write("bin/launcher", "#!/usr/bin/python3\nimport inimage, beta").chmod(0o755)  # as torchrun is
    mounts = [f"{project.root}/site:/usr/lib/python3/dist-packages:ro", f"{project.root}/bin:/usr/local/bin:ro"]
    target = {"backend": "container", "engine": engine, "image": container_lab["CONTAINER_LAB_IMAGE"], "mounts": mounts}
    write_provided(project, target, run=f"launcher\n{REPORT}")
    installed = project.cli("install")
    assert installed.code == 0, installed.out + installed.err
    assert project.cli("install").out.startswith("Nothing to install")
    project.write("src/mymodel.py", "WHO = 'edited since'")
    assert_provided(project.run(), "edited since")
