from pathlib import Path

from setuptools import find_packages, setup

# Triton's own project installs a `triton_kernels` package and `recipes` is anybody's name,
# so these two folders are installed under names of our own.
RENAMED = {"qat_triton_kernels": "triton_kernels", "qat_recipes": "recipes"}

setup(
    name="exact-qat",
    version="0.1.0",
    description="Quantization-aware training in PyTorch with bit-exact TFLite export",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[*find_packages(include=["qat", "qat.*"]), *RENAMED],
    package_dir={"qat": "qat", **RENAMED},
    package_data={"": ["py.typed", "*.html", "*.yaml"]},
    install_requires=[
        # No bounds on torch, and no Triton: either could make pip replace the user's own build.
        # `import qat` checks the version, and GPU builds of torch bring their own Triton.
        "torch",
        "ai-edge-litert>=2.4.1",  # earlier releases round MUL and RELU differently
        "flatbuffers>=24.3.25",
        "jinja2>=3.1.4",
        "llvmlite>=0.44",
        "numba>=0.61.2",
        "numpy>=2.0.2",
        "pillow>=10.4",
        "protobuf>=5.29.1",
        "ruamel.yaml>=0.18.6",
        "scikit-learn>=1.5.2",
        "soundfile>=0.12.1",
        "tabulate>=0.9",
        "tensorboard>=2.19",
        "tqdm>=4.66.5",
    ],
    extras_require={
        "dev": [
            "accelerate",
            "build",
            "ethos-u-vela; python_version < '3.14'",  # it has no later wheel, and is slow to build
            "hypothesis",
            "import-linter",
            "lightning",
            "matplotlib",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "tflite-micro; sys_platform == 'linux' and platform_machine == 'x86_64'",
            "transformers",
            "triton; sys_platform == 'linux'",
            "types-tabulate",
            "types-tqdm",
        ],
    },
    entry_points={"console_scripts": ["qat = qat.cli:main"]},
)
