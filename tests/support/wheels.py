"""Tiny real wheels, and a package index for them in a folder, so that uv and pip need no network."""

import zipfile

# A build backend that needs nothing to be downloaded. It makes an editable wheel of a project whose code is in src/.
_BACKEND = """\
import os, tomllib, zipfile

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    project = tomllib.load(open("pyproject.toml", "rb"))["project"]
    stem = f"{project['name']}-{project['version']}"
    with zipfile.ZipFile(f"{wheel_directory}/{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{project['name']}.pth", os.path.abspath("src") + "\\n")
        metadata = "Metadata-Version: 2.1\\nName: %(name)s\\nVersion: %(version)s\\n" % project
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return f"{stem}-py3-none-any.whl"
"""
_PYPROJECT = """\
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "mymodel"
version = "0.3"
dependencies = ["beta"]
optional-dependencies = {training = ["gamma"], docs = ["nowhere"]}
"""


def make_wheel(folder, name, version, requires=()):
    """`import NAME` gives `VERSION`, and the program NAME prints it."""
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    files = {
        f"{name}.py": f"VERSION = {version!r}\ndef main(): print({name!r}, VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD")))
    return path


class Index:
    """A simple repository, as PEP 503 lays it out."""

    def __init__(self, folder):
        self.folder = folder
        self.url = folder.as_uri()

    def add(self, name, version, requires=()):
        home = self.folder / name
        make_wheel(home, name, version, requires)
        links = "".join(f'<a href="{wheel.name}">{wheel.name}</a>\n' for wheel in home.glob("*.whl"))
        (home / "index.html").write_text(f"<!DOCTYPE html><html><body>\n{links}</body></html>\n")
        return self


def stocked_index(folder):
    """alpha needs beta. gamma needs an old beta."""
    index = Index(folder).add("alpha", "1.0", ["beta"]).add("alpha", "2.0", ["beta>=2"])
    return index.add("beta", "1.0").add("beta", "2.0").add("gamma", "1.0", ["beta<2"])


def only_from(index, cache):
    """Variables that keep uv and pip to this index, whatever the machine's own settings are."""
    return {
        "UV_DEFAULT_INDEX": index.url,
        "UV_CACHE_DIR": str(cache),
        "UV_NO_CONFIG": "1",
        "UV_PYTHON_DOWNLOADS": "never",
        "PIP_INDEX_URL": index.url,
    }


def write_package(project):
    """Make the project a package, `mymodel`, which needs beta, and gamma for its extra `training`."""
    project.write("pyproject.toml", _PYPROJECT)
    project.write("backend.py", _BACKEND)
    project.write("src/mymodel.py", "WHO = 'first'\n")
