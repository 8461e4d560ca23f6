import runpy
import sys
import sysconfig
from pathlib import Path
from typing import List

from setuptools import find_packages, setup

HERE = Path(__file__).parent


def tensorflow_requirements() -> List[str]:
    """TensorFlow with its own Estimator where that installs, and else with what replaces it."""
    classic, modern, same_keras = 'python_version < "3.12"', 'python_version >= "3.12"', []

    # Each tf-keras demands its own TensorFlow, and pip would rather replace the installed
    # TensorFlow than try an older tf-keras. So ask for the one that matches.
    for found in Path(sysconfig.get_path("purelib")).glob("tensorflow-2.*.dist-info"):
        minor, python = int(found.name.split(".")[1]), "{}.{}".format(*sys.version_info)
        if minor >= 16:
            classic += f' and python_version != "{python}"'
            modern += f' or python_version == "{python}"'
            same_keras = [f'tf-keras==2.{minor}.*; python_version == "{python}"']

    return [
        f"tensorflow>=1.15,<2.16; {classic}",
        f"numpy<2; {classic}",  # Or uv pairs NumPy 2 with TensorFlow 2.14, which cannot load it.
        'protobuf<3.21; python_version < "3.8"',  # TensorFlow 1.15 needs this, and does not say.
        f"tensorflow>=2.16; {modern}",
        f"tensorflow-estimator==2.15.*; {modern}",
        f"tf-keras>=2.16; {modern}",
        *same_keras,
    ]


setup(
    name="tfhooks",
    version=runpy.run_path(str(HERE / "tfhooks" / "__init__.py"))["__version__"],
    description="Hooks and host_calls that report the same numbers on CPU, GPU and Cloud TPU",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_packages(include=["tfhooks", "tfhooks.*"]),
    package_data={"tfhooks": ["py.typed"]},
    python_requires=">=3.7",
    install_requires=["numpy", "psutil", "tabulate", "tqdm>=4.60", *tensorflow_requirements()],
    extras_require={
        "gcs": ["google-cloud-storage"],
        "mlflow": ["mlflow-skinny", "alembic", "sqlalchemy"],  # Its default store is SQLite.
        "plot": ["matplotlib"],
        # Without the floor, pip takes a protobuf that is slow on 3.11 and breaks newer TensorFlow.
        "tpu": ["cloud-tpu-client>=0.10", 'protobuf>=4.21; python_version >= "3.11"'],
        "tpu-vm": ["google-cloud-tpu"],
        "wandb": ["wandb"],
    },
    entry_points={"console_scripts": ["tfhooks = tfhooks.cli:main"]},
)
